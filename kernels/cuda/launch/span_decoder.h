#pragma once

#include "kernels/cuda/launch/bands.h"
#include "kernels/cuda/launch/frame_tables.h"
#include "kernels/cuda/launch/span_weights.h"

namespace kvtrie::cuda {

// Decodes from 1 to kMaxBatchFrames predictive frames of one profile. `weights` has each job's span, and jobs of one
// span should be neighbours. The result is a report for each, on the GPU.
const Report* LaunchSpanDecode(Queue& queue, std::span<const SpanWeights* const> weights,
                               std::span<const FrameJob> jobs, uint64_t product_overhead = kProductOverhead);

}  // namespace kvtrie::cuda
