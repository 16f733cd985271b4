#pragma once

#include "client/core/context.h"
#include "client/core/prompt_keys.h"
#include "client/types/nearness.h"

namespace kvtrie::near {

// It reads no KV, and leaves what is stored as near to eviction as it was. The request's prompt is not read.
Result<Nearness> FindNearest(const PipelineContext& context, const PromptKeys& keys, const NearestRequest& request,
                             Deadline deadline);

}  // namespace kvtrie::near
