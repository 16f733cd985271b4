#pragma once

#include "client/parallel/gpu_work.h"
#include "client/write/writer.h"

namespace kvtrie {

// A put of KV on the GPU. For the codec predictive, a team encodes together: rank 0 plans the put, orders its frames at
// the steps, and sends them. The others encode what it orders, and return its outcome.
Outcome WriteFromGpu(const PipelineContext& context, PromptWrite write, GpuWork& work, Deadline deadline);

}  // namespace kvtrie
