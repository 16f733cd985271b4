// The kernels of the codec exact. A block takes a chunk, and each of its warps a quarter of that.
#pragma once

#include <array>

#include "kernels/cuda/device/frames.h"
#include "kernels/format/exact.h"

namespace kvtrie::cuda {

// The codes of each tier, and then the leftovers.
using TierCounts = std::array<uint32_t, exact::kTiers + 1>;

// What a first pass learns of a chunk.
struct Chunk {
  uint32_t offset = 0;  // In the payload. Only a decoder sets it.
  uint32_t size = 0;
  TierCounts counts{};
};

struct ExactArgs {
  Batch batch;
  Chunk* chunks = nullptr;        // [frame][most_slots]
  uint8_t* references = nullptr;  // [frame][widest], and a spare word. These two only for an encoder.
  TierCounts* before = nullptr;   // [frame][most_slots][warp]: those of the chunk's earlier quarters.
  uint32_t most_slots = 0;
  uint32_t widest = 0;
};

__global__ void MeasureChunks(ExactArgs args);
__global__ void WriteChunks(ExactArgs args);  // Into payloads of zeros.

__global__ void CheckChunks(ExactArgs args);  // A warp for each chunk.
__global__ void DecodeChunks(ExactArgs args);

}  // namespace kvtrie::cuda
