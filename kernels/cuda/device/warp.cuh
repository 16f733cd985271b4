// What the threads of a warp work out together. All 32 must call.
#pragma once

#include "kernels/cuda/device/frames.h"

namespace kvtrie::cuda {

inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

// The standard ones take references, which device code cannot have to the host's constants.
template <typename T>
__device__ T Min(T one, T other) {
  return other < one ? other : one;
}

template <typename T>
__device__ T Max(T one, T other) {
  return other > one ? other : one;
}

// A NaN becomes the lower bound.
template <typename T>
__device__ T Clamp(T value, T lowest, T highest) {
  return value > lowest ? Min(value, highest) : lowest;
}

__device__ inline uint32_t Lane() { return threadIdx.x % kWarpThreads; }
__device__ inline uint32_t WarpInBlock() { return threadIdx.x / kWarpThreads; }
__device__ inline uint32_t WarpInGrid() { return blockIdx.x * kBlockWarps + WarpInBlock(); }
__device__ inline uint32_t ThreadInGrid() { return blockIdx.x * kBlockThreads + threadIdx.x; }

__device__ inline uint32_t CountBits(uint32_t bits) { return static_cast<uint32_t>(__popc(bits)); }
__device__ inline uint32_t Vote(bool choice) { return __ballot_sync(kAllLanes, static_cast<int>(choice)); }
__device__ inline uint32_t VotesBefore(uint32_t votes) { return CountBits(votes & ((1U << Lane()) - 1)); }

// Every lane gets the same bits.
template <typename T>
__device__ T WarpSum(T value) {
#pragma unroll
  for (int apart = kWarpThreads / 2; apart > 0; apart /= 2) value += __shfl_xor_sync(kAllLanes, value, apart);
  return value;
}

// Deals out `count` places to each lane in order, from `next` on. Returns the lane's first.
__device__ inline uint32_t Deal(uint32_t count, uint32_t& next) {
  uint32_t through = count;
#pragma unroll
  for (uint32_t apart = 1; apart < kWarpThreads; apart *= 2) {
    const uint32_t before = __shfl_up_sync(kAllLanes, through, apart);
    if (Lane() >= apart) through += before;
  }
  const uint32_t first = next + through - count;
  next += __shfl_sync(kAllLanes, through, kWarpThreads - 1);
  return first;
}

// The sum of term(index) over all indices below `count`.
template <typename T, typename Term>
__device__ T SumOver(uint32_t count, const Term& term) {
  T sum = 0;
#pragma unroll 4
  for (uint32_t index = Lane(); index < count; index += kWarpThreads) sum += term(index);
  return WarpSum(sum);
}

}  // namespace kvtrie::cuda
