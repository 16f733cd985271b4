// Keeps prompts from eviction. A pin is named after its prompt or by its caller, so any client can take it away.
#pragma once

#include "client/core/context.h"
#include "client/core/prompt_keys.h"
#include "client/types/hold.h"
#include "client/types/requests.h"

namespace kvtrie {

// All block.
Outcome PinPrompt(const PipelineContext& context, const PromptKeys& keys, Deadline deadline);
Outcome UnpinPrompt(const PipelineContext& context, const PromptKeys& keys, Deadline deadline);
Outcome HoldPrompt(const PipelineContext& context, const PromptKeys& keys, const HoldTerms& terms, Deadline deadline);
Status EndHoldOnNodes(const PipelineContext& context, uint64_t name, HoldEnd end, Deadline deadline);

}  // namespace kvtrie
