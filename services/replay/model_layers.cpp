#include "services/replay/model_layers.h"

#include <absl/strings/numbers.h>

#include <algorithm>
#include <cmath>
#include <set>

namespace kvtrie {
namespace {

// In Gemma 4, the layers of full attention have heads of their own, which is written in either of two ways.
double ValuesOfLayer(const ModelConfig& config, const ModelLayers& layers, size_t index, bool is_full) {
  if (layers.latent > 0) return layers.latent;
  for (const auto& item : config.Find({"per_layer_config"}).items()) {
    if (size_t number = 0; !absl::SimpleAtoi(item.key(), &number) || number != index) continue;
    const ModelConfig own = config.Part({"per_layer_config"}).Part({item.key().c_str()});
    return 2 * own.Count({"num_key_value_heads"}, layers.kv_heads) * own.Count({"head_dim"}, layers.key_dim);
  }
  const bool is_global = is_full && config.Text({"model_type"}) == "gemma4_text" && !config.Has({"per_layer_config"});
  if (!is_global) return layers.kv_heads * (layers.key_dim + layers.value_dim);
  const bool has_own_heads = config.Find({"attention_k_eq_v"}) == true;
  return 2 * config.Count({"global_head_dim"}) *
         (has_own_heads ? config.Count({"num_global_key_value_heads"}, layers.kv_heads) : layers.kv_heads);
}

void CountListed(const ModelConfig& config, const nlohmann::json& types, ModelLayers& layers) {
  const auto shared = static_cast<size_t>(config.Count({"num_kv_shared_layers"}, 0));
  for (size_t index = 0; index + shared < types.size(); ++index) {
    const std::string name = types[index].is_string() ? types[index].get<std::string>() : "";
    const auto is = [&name](const std::set<std::string_view>& names) { return names.contains(name); };
    if (is({"full_attention", "attention", "chunked_attention", "indexed_attention", "deepseek_sparse_attention"})) {
      ++layers.full;
      layers.values += ValuesOfLayer(config, layers, index, /*is_full=*/true);
    } else if (is({"sliding_attention"})) {
      ++layers.windowed;
      layers.values += ValuesOfLayer(config, layers, index, /*is_full=*/false);
    } else if (is({"linear_attention", "mamba", "conv"})) {
      ++layers.recurrent;
    } else if (!is({"mlp", "moe"})) {
      config.Refuse(Invalid("it has layers of the unknown type '", name, "'"));
    }
  }
}

// Configurations from before layer_types each say it in a way of their own.
void CountUnlisted(const ModelConfig& config, ModelLayers& layers) {
  if (const std::string pattern = config.Text({"hybrid_override_pattern"}); !pattern.empty()) {
    layers.full = static_cast<double>(std::ranges::count(pattern, '*'));
    layers.recurrent = static_cast<double>(std::ranges::count(pattern, 'M'));
  } else if (config.Has({"linear_num_value_heads"})) {
    layers.full = std::floor(layers.all / std::max(config.Count({"full_attention_interval"}, 4), 1.0));
    layers.recurrent = layers.all - layers.full;
  } else if (const ModelConfig lists =
                 config.Has({"linear_attn_config"}) ? config.Part({"linear_attn_config"}) : config;
             lists.Has({"full_attn_layers", "full_attn_idxs"})) {
    layers.full = static_cast<double>(lists.Find({"full_attn_layers", "full_attn_idxs"}).size());
    layers.recurrent = layers.all - layers.full;
  } else if (config.Has({"mamba_num_heads", "linear_num_heads", "global_head_dim", "num_kv_shared_layers"})) {
    config.Refuse(Invalid("its configuration has no layer_types"));
  } else if (config.Find({"sliding_window"}).is_number() && config.Find({"use_sliding_window"}) != false) {
    const std::string type = config.Text({"model_type"});
    const double period = type == "gemma2" ? 2 : 6;
    layers.full = type.starts_with("gemma")
                      ? std::floor(layers.all / std::max(config.Count({"sliding_window_pattern"}, period), 1.0))
                      : std::min(config.Count({"max_window_layers"}, 0), layers.all);
    layers.windowed = layers.all - layers.full;
  } else {
    layers.full = layers.all;
  }
  layers.values = (layers.full + layers.windowed) * ValuesOfLayer(config, layers, 0, /*is_full=*/false);
}

void ReadWidths(const ModelConfig& config, ModelLayers& layers) {
  layers.hidden = config.Count({"hidden_size", "n_embd"});
  layers.heads = config.Count({"num_attention_heads", "n_head"});
  if (config.Has({"kv_lora_rank"})) {
    const double rotated = config.Count({"qk_rope_head_dim"});
    layers.latent = config.Count({"kv_lora_rank"}) + rotated;
    layers.key_dim = config.Count({"qk_nope_head_dim"}) + rotated;
    layers.value_dim = config.Count({"v_head_dim"});
    return;
  }
  // What a configuration leaves out has its family's default, which is not always the usual one.
  const std::string type = config.Text({"model_type"});
  const std::set<std::string_view> ungrouped = {"llama", "gpt2", "gptj", "gpt_neox", "opt", "bloom", "phi"};
  layers.kv_heads = ungrouped.contains(type) && !config.Has({"num_key_value_heads"})
                        ? layers.heads
                        : config.Count({"num_key_value_heads"});
  const bool has_own_width =
      type.starts_with("gemma") || type == "qwen3" || config.Has({"head_dim", "attention_head_dim"});
  layers.key_dim =
      has_own_width ? config.Count({"head_dim", "attention_head_dim"}) : std::floor(layers.hidden / layers.heads);
  layers.value_dim = layers.key_dim;
}

}  // namespace

ModelLayers ReadLayers(const ModelConfig& config) {
  ModelLayers layers;
  ReadWidths(config, layers);
  if (const nlohmann::json& types = config.Find({"layer_types", "layers_block_type"}); types.is_array()) {
    layers.all = static_cast<double>(types.size());
    CountListed(config, types, layers);
  } else {
    layers.all = config.Count({"num_hidden_layers", "n_layer"});
    CountUnlisted(config, layers);
  }
  return layers;
}

}  // namespace kvtrie
