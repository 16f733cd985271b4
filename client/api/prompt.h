// Loads a prompt over all its cache groups. A hit ends only where every layer has what it needs.
#pragma once

#include "client/core/context.h"
#include "client/core/prompt_keys.h"
#include "client/types/requests.h"

namespace kvtrie {

class GpuWork;
class LayerProgress;

// Loads the longest hit that `found` promises into a valid view, or the next longest if a cache group fails.
// The findings must lead to the prompt, and the view be numbered as the model is.
// `gpu` is for a destination that lies there, and otherwise null. With `progress` it loads layer by layer, and
// releases those of full attention.
Task<Outcome> ReadPrompt(const PipelineContext& context, const PromptKeys& keys, Findings found,
                         const KvView& destination, GpuWork* gpu, LayerProgress* progress, Deadline deadline);

}  // namespace kvtrie
