// Works out why a prompt misses, from what every node knows. It changes nothing, not even the order of eviction.
#pragma once

#include "client/core/context.h"
#include "client/core/prompt_keys.h"
#include "client/types/explanation.h"

namespace kvtrie {

Explanation ExplainPrompt(const PipelineContext& context, const PromptKeys& keys, Deadline deadline);

}  // namespace kvtrie
