// Kernels for 64 threads. The emulation is worth only what it catches, so all but the first have a bug.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace kvtrie::test {

inline constexpr uint32_t kWordCount = 64;

struct Words {
  uint32_t* data = nullptr;
};

__global__ void Reverses(Words words);
__global__ void ReversesTooSoon(Words words);
__global__ void ReversesAWarpTooSoon(Words words);
__global__ void ReversesPastItsArray(Words words);
__global__ void WritesOnePast(Words words);
__global__ void LoadsUnaligned(Words words);
__global__ void VotesWithoutALane(Words words);
__global__ void SkipsABarrier(Words words);

}  // namespace kvtrie::test
