// Keeps prompts from eviction and expiry. A pin is named after its prompt, so any client can take it away.
#pragma once

#include "client/core/context.h"
#include "client/core/prompt_keys.h"
#include "client/types/requests.h"

namespace kvtrie {

// Both block.
Outcome PinPrompt(const PipelineContext& context, const PromptKeys& keys, Deadline deadline);
Outcome UnpinPrompt(const PipelineContext& context, const PromptKeys& keys, Deadline deadline);

}  // namespace kvtrie
