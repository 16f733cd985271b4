// Takes KV through a queue and into payloads on the host.
#pragma once

#include "kernels/cuda/launch/span_weights.h"
#include "kernels/cuda/runtime/frame_pool.h"

namespace kvtrie::cuda {

// One batch, whose frames are of one span if it has `weights`. With several ranks in the queue it is collective.
struct EncodeBatch {
  const CodecSpec* codec = nullptr;
  const SpanWeights* weights = nullptr;
  std::span<EncodeJob* const> jobs;
  FramePool* pinned = nullptr;  // For the jobs that have seal_bytes.

  // How many of the jobs fit the queue, or zero.
  [[nodiscard]] size_t MostThatFit(const Queue& queue) const;

  // Gives the rank's own jobs their payloads and statuses, and returns them. That counts only if the queue, which it
  // leaves finished, has not failed on any rank.
  std::span<EncodeJob* const> Run(Queue& queue) const;
};

}  // namespace kvtrie::cuda
