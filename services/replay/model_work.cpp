#include "services/replay/model_work.h"

#include <set>

namespace kvtrie {
namespace {

double AttentionWeights(const ModelConfig& config, const ModelLayers& layers) {
  const double queries = layers.heads * layers.key_dim;
  const double output = layers.heads * layers.value_dim * layers.hidden;
  if (layers.latent == 0)
    return layers.hidden * (queries + layers.kv_heads * (layers.key_dim + layers.value_dim)) + output;
  const double rank = config.Count({"q_lora_rank"}, 0);
  const double expanded = layers.heads * (config.Count({"qk_nope_head_dim"}) + layers.value_dim);
  return (rank > 0 ? rank * (layers.hidden + queries) : layers.hidden * queries) + layers.hidden * layers.latent +
         config.Count({"kv_lora_rank"}) * expanded + output;
}

// Those that one token passes, over all layers. Each of these families has gated MLPs, of three matrices.
double MlpWeights(const ModelConfig& config, const ModelLayers& layers) {
  const double dense = config.Count({"intermediate_size"});
  const double experts = config.Count({"n_routed_experts", "num_local_experts", "num_experts"}, 0);
  if (experts == 0) return 3 * layers.hidden * dense * layers.all;
  const double active = config.Count({"num_experts_per_tok"}) + config.Count({"n_shared_experts"}, 0);
  const double sparse = 3 * active * config.Count({"moe_intermediate_size"}, dense) + experts;
  const double dense_layers = std::min(config.Count({"first_k_dense_replace"}, 0), layers.all);
  return layers.hidden * (3 * dense * dense_layers + sparse * (layers.all - dense_layers));
}

}  // namespace

std::optional<PrefillWork> WorkOfModel(const nlohmann::json& json, const ModelLayers& layers) {
  const std::set<std::string_view> known = {"deepseek_v3", "gemma2", "gemma3_text", "glm4_moe",  "gpt_oss",
                                            "kimi_k2",     "llama",  "minimax_m2",  "mistral",   "mixtral",
                                            "phi3",        "qwen2",  "qwen3",       "qwen3_moe", "smollm3"};
  Status error;
  const ModelConfig config(json, error);
  const bool is_irregular =
      config.Count({"decoder_sparse_step", "moe_layer_freq"}, 1) != 1 || !config.Find({"mlp_only_layers"}).empty();
  if (!known.contains(config.Text({"model_type"})) || is_irregular) return std::nullopt;
  const double per_key = 2 * layers.heads * (layers.key_dim + layers.value_dim);
  const PrefillWork work = {
      .per_token = 2 * (layers.all * AttentionWeights(config, layers) + MlpWeights(config, layers)),
      .per_key = per_key * layers.full,
      .per_windowed_key = per_key * layers.windowed,
      .window = layers.windowed > 0 ? config.Count({"sliding_window"}) : 0};
  return error.ok() ? std::optional(work) : std::nullopt;
}

}  // namespace kvtrie
