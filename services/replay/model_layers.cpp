#include "services/replay/model_layers.h"

#include <algorithm>
#include <cmath>
#include <set>

namespace kvtrie {
namespace {

void CountListed(const ModelConfig& config, const nlohmann::json& types, ModelLayers& layers) {
  for (const nlohmann::json& type : types) {
    const std::string name = type.is_string() ? type.get<std::string>() : "";
    const auto is = [&name](const std::set<std::string_view>& names) { return names.contains(name); };
    if (is({"full_attention", "attention", "chunked_attention", "indexed_attention"})) {
      ++layers.full;
    } else if (is({"sliding_attention"})) {
      ++layers.windowed;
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
  } else if (config.Has({"full_attention_interval"})) {
    layers.full = std::floor(layers.all / config.Count({"full_attention_interval"}));
    layers.recurrent = layers.all - layers.full;
  } else if (const ModelConfig lists =
                 config.Has({"linear_attn_config"}) ? config.Part({"linear_attn_config"}) : config;
             lists.Has({"full_attn_layers", "full_attn_idxs"})) {
    layers.full = static_cast<double>(lists.Find({"full_attn_layers", "full_attn_idxs"}).size());
    layers.recurrent = layers.all - layers.full;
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
}

}  // namespace

ModelLayers ReadLayers(const ModelConfig& config) {
  ModelLayers layers;
  if (const nlohmann::json& types = config.Find({"layer_types", "layers_block_type"}); types.is_array()) {
    layers.all = static_cast<double>(types.size());
    CountListed(config, types, layers);
  } else {
    layers.all = config.Count({"num_hidden_layers", "n_layer"});
    CountUnlisted(config, layers);
  }
  layers.hidden = config.Count({"hidden_size", "n_embd"});
  layers.heads = config.Count({"num_attention_heads", "n_head"});
  if (config.Has({"kv_lora_rank"})) {
    const double rotated = config.Count({"qk_rope_head_dim"});
    layers.latent = config.Count({"kv_lora_rank"}) + rotated;
    layers.key_dim = config.Count({"qk_nope_head_dim"}) + rotated;
    layers.value_dim = config.Count({"v_head_dim"});
    return layers;
  }
  // What a configuration leaves out has its family's default, which is not always the usual one.
  const std::string type = config.Text({"model_type"});
  const std::set<std::string_view> ungrouped = {"llama", "gpt2", "gptj", "gpt_neox", "opt", "bloom", "phi"};
  layers.kv_heads = ungrouped.contains(type) && !config.Has({"num_key_value_heads"})
                        ? layers.heads
                        : config.Count({"num_key_value_heads"});
  const bool has_own_width = type.starts_with("gemma") || config.Has({"head_dim", "attention_head_dim", "kv_channels"});
  layers.key_dim =
      has_own_width ? config.Count({"head_dim", "attention_head_dim", "kv_channels"}) : layers.hidden / layers.heads;
  layers.value_dim = config.Count({"v_head_dim"}, layers.key_dim);
  return layers;
}

}  // namespace kvtrie
