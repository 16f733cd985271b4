#pragma once

#include "client/parallel/gpu_work.h"
#include "client/write/writer.h"

namespace kvtrie {

// Whether the codec needs the heads of all ranks. Without its team, a rank's own heads go by the fallback.
bool WritesJointly(const PipelineContext& context, const GpuWork& work);

// Rank 0 plans the put, orders its frames at the steps, and sends them. The others encode what it orders, and return
// its outcome. It blocks.
Outcome WriteJointly(const PipelineContext& context, PromptWrite write, GpuWork& work, Deadline deadline);

}  // namespace kvtrie
