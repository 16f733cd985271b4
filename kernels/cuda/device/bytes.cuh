// The fields of a payload, which lie at any byte or bit.
#pragma once

#include "kernels/cuda/device/warp.cuh"

namespace kvtrie::cuda {

__device__ inline uint32_t PlaneBytes(uint32_t count) { return (count + 7) / 8; }

// Up to eight bytes, lowest first. It touches no aligned word that holds none of them.
__device__ inline uint64_t LoadBytes(const uint8_t* from, uint32_t count) {
  if (count == 0) return 0;
  const auto skipped = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(from) % 8);
  const auto* words = reinterpret_cast<const uint64_t*>(from - skipped);
  uint64_t bytes = words[0] >> 8 * skipped;
  if (skipped + count > 8) bytes |= words[1] << (64 - 8 * skipped);
  return bytes & ~uint64_t{0} >> (64 - 8 * count);
}

__device__ inline uint32_t LoadField(const uint8_t* from, uint32_t count) {
  return static_cast<uint32_t>(LoadBytes(from, count));
}

__device__ inline void StoreBytes(uint8_t* to, uint64_t bytes, uint32_t count) {
#pragma unroll
  for (uint32_t index = 0; index < 8; ++index) {
    if (index < count) to[index] = static_cast<uint8_t>(bytes >> 8 * index);
  }
}

// Up to eight bits of a plane.
__device__ inline uint32_t LoadBits(const uint8_t* plane, uint32_t first, uint32_t count) {
  if (count == 0) return 0;
  const uint32_t bits = plane[first / 8] | uint32_t{plane[(first + count - 1) / 8]} << 8;
  return bits >> first % 8 & ((1U << count) - 1);
}

// Sets bits in a plane that began as zeros.
__device__ inline void SetBits(uint8_t* plane, uint32_t first, uint32_t bits) {
  uint8_t* const byte = plane + first / 8;
  const auto skipped = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(byte) % 4);
  auto* const words = reinterpret_cast<uint32_t*>(byte - skipped);
  const uint64_t placed = uint64_t{bits} << (8 * skipped + first % 8);
  if (static_cast<uint32_t>(placed) != 0) atomicOr(words, static_cast<uint32_t>(placed));
  if (placed >> 32 != 0) atomicOr(words + 1, static_cast<uint32_t>(placed >> 32));
}

__device__ inline uint32_t LowWord(uint64_t bytes) { return static_cast<uint32_t>(bytes); }
__device__ inline uint32_t HighWord(uint64_t bytes) { return static_cast<uint32_t>(bytes >> 32); }
__device__ inline uint64_t JoinWords(uint32_t low, uint32_t high) { return uint64_t{high} << 32 | low; }

// Bytes that begin anywhere, taken eight at a time as aligned words. Offsets are multiples of eight.
class UnalignedBytes {
 public:
  __device__ explicit UnalignedBytes(uint8_t* first)
      : shift_(reinterpret_cast<uintptr_t>(first) % 4 * 8), aligned_(first - shift_ / 8) {}

  // Another byte must follow them.
  [[nodiscard]] __device__ uint64_t Load(uint32_t offset) const {
    const auto* const words = reinterpret_cast<const uint32_t*>(aligned_ + offset);
    return JoinWords(__funnelshift_r(words[0], words[1], shift_), __funnelshift_r(words[1], words[2], shift_));
  }

  // The first `lanes` lanes of a warp store neighbouring bytes, over zeros. All 32 must call.
  __device__ void Store(uint32_t offset, uint64_t bytes, uint32_t lanes) const {
    auto* const words = reinterpret_cast<uint32_t*>(aligned_ + offset);
    const uint32_t before = __shfl_up_sync(kAllLanes, HighWord(bytes), 1);
    if (Lane() >= lanes) return;
    if (Lane() == 0) {
      atomicOr(words, LowWord(bytes) << shift_);
    } else {
      words[0] = __funnelshift_l(before, LowWord(bytes), shift_);
    }
    words[1] = __funnelshift_l(LowWord(bytes), HighWord(bytes), shift_);
    if (Lane() + 1 == lanes) atomicOr(words + 2, __funnelshift_l(HighWord(bytes), 0, shift_));
  }

 private:
  uint32_t shift_;
  uint8_t* aligned_;
};

__device__ inline bool PaddedWithZeros(const uint8_t* planes, uint32_t plane_count, uint32_t count) {
  for (uint32_t plane = 0; plane < plane_count && count % 8 != 0; ++plane) {
    if (planes[plane * PlaneBytes(count) + count / 8] >> count % 8 != 0) return false;
  }
  return true;
}

// Whether a payload begins with these bytes, of which the first is its version. Bits outside `mask` may be anything.
__device__ inline FrameStatus CheckOpening(const Frame& frame, uint32_t opening, uint32_t count,
                                           uint32_t mask = 0xFFFFFFFF) {
  if (frame.size > 0 && frame.payload[0] > static_cast<uint8_t>(opening)) return FrameStatus::kNewer;
  return frame.size >= count && (LoadField(frame.payload, count) & mask) == opening ? FrameStatus::kOk
                                                                                    : FrameStatus::kDamaged;
}

}  // namespace kvtrie::cuda
