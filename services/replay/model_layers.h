// The kinds and widths of a model's layers.
#pragma once

#include "services/replay/model_config.h"

namespace kvtrie {

struct ModelLayers {
  double all = 0;
  double full = 0;  // Without those that read the KV of another.
  double windowed = 0;
  double recurrent = 0;

  double hidden = 0;
  double heads = 0;
  double kv_heads = 0;
  double key_dim = 0;    // Of a head.
  double value_dim = 0;  // Likewise.
  double latent = 0;     // With latent attention, all that a layer keeps of a token.
  double values = 0;     // What all layers keep of a token.
};

ModelLayers ReadLayers(const ModelConfig& config);

}  // namespace kvtrie
