// What a model's KV takes and its prefill costs in vLLM, by its configuration alone.
#pragma once

#include <optional>

#include "services/replay/prefill.h"

namespace kvtrie {

struct ModelSize {
  uint32_t layers = 0;     // That keep KV for each token. Windows count in full, since a hit may end anywhere.
  double row_bytes = 0;    // For each token, over those layers.
  double index_bytes = 0;  // Likewise, of sparse attention's indexer.
  double state_bytes = 0;  // Of one state of all recurrent layers.
  std::optional<PrefillWork> work;
};

// Refuses a model that keeps anything which it does not know. With `value_bytes` of zero, the configuration decides.
Result<ModelSize> SizeModel(const std::string& model, uint32_t value_bytes);

}  // namespace kvtrie
