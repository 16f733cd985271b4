// Describes views to kernels.
#pragma once

#include <span>
#include <vector>

#include "kernels/codecs/predictive/payload.h"
#include "kernels/cuda/launch/queue.h"
#include "kernels/parallel/accelerator.h"

namespace kvtrie::cuda {

// A grid counts frames in y.
inline constexpr size_t kMaxBatchFrames = 4096;

// One frame of a batch. All are of one dtype, and their views lie on the GPU.
struct FrameJob {
  KvSlice slice;
  uint32_t stop = 0;
  std::span<uint8_t> payload;  // On the GPU; see Frame.

  // To decode predictive, as ReadOutline gives them. If they are not the payload's, it is reported as damaged.
  std::vector<predictive::LevelCounts> levels;
};

// What an encoder leaves on the GPU: a report for each frame, which says how much of its room the payload takes.
struct Encoded {
  std::vector<std::span<uint8_t>> rooms;
  const Report* reports = nullptr;
};

struct FrameTables {
  Batch batch;
  uint32_t frames = 0;
  uint32_t most_slots = 0;
  uint32_t widest = 0;
};

inline bool HasHead(std::span<const Part> parts, uint32_t layer, uint32_t head) {
  return std::ranges::any_of(
      parts, [=](const Part& part) { return part.Overlap({layer, layer + 1, head, head + 1}).area() > 0; });
}

// Kernels leave alone the heads outside `own`. `padding` frames without rows follow the jobs, of which there is one at
// least.
FrameTables UploadFrames(Queue& queue, std::span<const FrameJob> jobs, std::span<const Part> own, size_t padding = 0);

}  // namespace kvtrie::cuda
