#include "tests/emulation/planted_bugs.h"

#include <array>

namespace kvtrie::test {
namespace {

using SharedWords = std::array<uint32_t, kWordCount>;

__device__ void ReadAnothersWord(Words words, SharedWords& shared, uint32_t other, bool waits) {
  shared[threadIdx.x] = words.data[threadIdx.x];
  if (waits) __syncthreads();
  words.data[threadIdx.x] = shared[other];
}

}  // namespace

__global__ void Reverses(Words words) {
  __shared__ SharedWords shared;
  ReadAnothersWord(words, shared, kWordCount - 1 - threadIdx.x, true);
}

__global__ void ReversesTooSoon(Words words) {
  __shared__ SharedWords shared;
  ReadAnothersWord(words, shared, kWordCount - 1 - threadIdx.x, false);
}

__global__ void ReversesAWarpTooSoon(Words words) {
  __shared__ SharedWords shared;
  ReadAnothersWord(words, shared, threadIdx.x ^ 31, false);
}

__global__ void ReversesPastItsArray(Words words) {
  __shared__ SharedWords shared;
  ReadAnothersWord(words, shared, kWordCount - threadIdx.x, true);
}

__global__ void WritesOnePast(Words words) { words.data[threadIdx.x + 1] = 1; }

__global__ void LoadsUnaligned(Words words) {
  words.data[0] = static_cast<uint32_t>(*reinterpret_cast<const double*>(words.data + 1));
}

__global__ void VotesWithoutALane(Words words) { words.data[0] = threadIdx.x == 5 ? 0 : __ballot_sync(0xFFFFFFFF, 1); }

__global__ void SkipsABarrier(Words words) {
  if (threadIdx.x < 32) __syncthreads();
  words.data[0] = 1;
}

}  // namespace kvtrie::test
