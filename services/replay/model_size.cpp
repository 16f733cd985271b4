#include "services/replay/model_size.h"

#include <absl/strings/str_split.h>

#include <algorithm>

#include "common/base/limits.h"
#include "services/replay/model_work.h"

namespace kvtrie {
namespace {

// A family's code may keep more than its configuration tells, so only those that were compared with it are sized.
constexpr const char* kFamilies =
    "apertus bloom cohere cohere2 deepseek_v2 deepseek_v3 deepseek_v32 ernie4_5 ernie4_5_moe exaone4 gemma gemma2 "
    "gemma3_text gemma3n_text gemma4_text glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa gpt2 gpt_neox gpt_oss gptj "
    "granite granitemoe hunyuan_v1_dense hunyuan_v1_moe kimi_k2 kimi_linear lfm2 lfm2_moe llama llama4_text "
    "minimax_m2 ministral ministral3 mistral mixtral nemotron_h olmo olmo2 olmo3 olmoe opt phi phi3 phimoe qwen2 "
    "qwen2_5_vl qwen2_5_vl_text qwen2_moe qwen2_vl qwen2_vl_text qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe "
    "qwen3_next qwen3_vl qwen3_vl_moe_text qwen3_vl_text seed_oss smollm3 stablelm starcoder2 ";

bool IsKnownFamily(const std::string& type) {
  const std::vector<std::string> families = absl::StrSplit(kFamilies, ' ', absl::SkipEmpty());
  return std::ranges::find(families, type) != families.end();
}

// vLLM serves a float32 checkpoint in 16 bits, and takes up the KV dtype that a quantized one names.
uint32_t ValueBytes(const ModelConfig& whole) {
  ModelConfig quantization = whole.Part({"quantization_config"});
  if (quantization.Has({"quantization"})) quantization = quantization.Part({"quantization"});
  const ModelConfig scheme = quantization.Part({"kv_cache_scheme", "kv_cache_quant_algo"});
  if (scheme.json().is_null()) return 2;
  if (scheme.json() != "FP8" && scheme.Count({"num_bits"}, 0) != 8) {
    whole.Refuse(Invalid("its KV is quantized to something other than 8 bits"));
  }
  return 1;
}

// Of one layer: its convolution's last inputs, in 16 bits, and its recurrence's matrices.
double StateBytes(const ModelConfig& config, const ModelLayers& layers) {
  if (config.Has({"linear_num_value_heads"})) {  // The gated delta rule.
    const double key_dim = config.Count({"linear_key_head_dim"});
    const double values = config.Count({"linear_num_value_heads"}) * config.Count({"linear_value_head_dim"});
    const double inputs = 2 * config.Count({"linear_num_key_heads"}) * key_dim + values;
    const double width = config.Text({"mamba_ssm_dtype"}) == "float32" ? 4 : 2;
    return 2 * inputs * (config.Count({"linear_conv_kernel_dim"}) - 1) + width * values * key_dim;
  }
  if (config.Has({"linear_attn_config", "linear_num_heads"})) {  // Kimi's delta attention.
    const bool is_nested = config.Has({"linear_attn_config"});
    const ModelConfig linear = is_nested ? config.Part({"linear_attn_config"}) : config;
    const double dim = linear.Count({"linear_head_dim", "head_dim"});
    const double values = linear.Count({"linear_num_heads", "num_heads"}) * dim;
    return 2 * 3 * values * (linear.Count({"linear_conv_kernel_dim", "short_conv_kernel_size"}) - 1) + 4 * values * dim;
  }
  if (config.Has({"mamba_num_heads"})) {  // Mamba-2.
    const double state = config.Count({"ssm_state_size"});
    const double values = config.Count({"mamba_num_heads"}) * config.Count({"mamba_head_dim"});
    const double inputs = values + 2 * config.Count({"n_groups"}) * state;
    const double width = config.Text({"mamba_ssm_cache_dtype"}).ends_with("16") ? 2 : 4;
    return 2 * inputs * (config.Count({"conv_kernel"}, 4) - 1) + width * values * state;
  }
  if (config.Has({"conv_L_cache"})) return 2 * layers.hidden * (config.Count({"conv_L_cache"}) - 1);
  config.Refuse(Invalid("its recurrent layers are of an unknown kind"));
  return 0;
}

// A key of the indexer is fp8 with a float for each 128 values. An fp8 latent beside it is too, and keeps its rotated
// part in 16 bits.
void AddIndex(const ModelConfig& config, const ModelLayers& layers, uint32_t value_bytes, ModelSize& size) {
  constexpr double kScaled = 1 + 4.0 / 128;
  const nlohmann::json& types = config.Find({"indexer_types"});
  const double indexed = layers.full - static_cast<double>(std::count(types.begin(), types.end(), "shared"));
  size.index_bytes = std::max(indexed, 0.0) * config.Count({"index_head_dim"}) * kScaled;
  const double rank = config.Count({"kv_lora_rank"});
  if (value_bytes == 1) size.row_bytes = layers.full * (rank * kScaled + 2 * (layers.latent - rank));
}

}  // namespace

Result<ModelSize> SizeModel(const std::string& model, uint32_t value_bytes) {
  const Result<std::filesystem::path> path = FindModelConfig(model);
  if (!path.ok()) return path.status();
  const Result<nlohmann::json> json = ReadModelConfig(*path);
  if (!json.ok()) return json.status();

  Status error;
  const ModelConfig whole(*json, error);
  const ModelConfig::Names language = {"text_config", "llm_config", "language_config"};
  const ModelConfig config = whole.Find(language).is_object() ? whole.Part(language) : whole;
  if (const std::string type = (config.Has({"model_type"}) ? config : whole).Text({"model_type"});
      !IsKnownFamily(type)) {
    config.Refuse(Invalid("what the model_type '", type, "' keeps of a token is not known"));
  }
  const ModelLayers layers = ReadLayers(config);
  if (value_bytes == 0) value_bytes = ValueBytes(whole);
  const double attending = layers.full + layers.windowed;
  ModelSize size = {.row_bytes = layers.values * value_bytes};
  if (layers.recurrent > 0) size.state_bytes = layers.recurrent * StateBytes(config, layers);
  if (config.Has({"index_head_dim"})) AddIndex(config, layers, value_bytes, size);
  if (attending == 0 || attending > kMaxLayers) {
    config.Refuse(Invalid("it needs from 1 to ", kMaxLayers, " layers of attention"));
  }
  if (!error.ok()) return Invalid(error.message(), ". Give --layers, --heads and --head-dim instead");
  size.layers = static_cast<uint32_t>(attending);
  size.work = WorkOfModel(config.json(), layers);
  return size;
}

}  // namespace kvtrie
