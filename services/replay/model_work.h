#pragma once

#include <optional>

#include "services/replay/model_layers.h"
#include "services/replay/prefill.h"

namespace kvtrie {

// Empty unless the family's matrices are known. The output head is left out, since prefill runs it for one token.
std::optional<PrefillWork> WorkOfModel(const nlohmann::json& json, const ModelLayers& layers);

}  // namespace kvtrie
