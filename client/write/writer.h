#pragma once

#include "client/write/write_plan.h"

namespace kvtrie {

// Stores what the cluster lacks of a prompt, over all its cache groups.
Task<Outcome> WritePrompt(const PipelineContext& context, const PromptWrite& write, Deadline deadline);

}  // namespace kvtrie
