#pragma once

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming, performance-enum-size): NVIDIA's names.
namespace kvtrie::emulation {

enum class WarpOperation : uint8_t { kSync, kVote, kShuffle };

// Each lane gives a value, and gets all 32. They last until its next call.
const uint64_t* MeetWarp(WarpOperation operation, uint32_t mask, uint64_t value);
void MeetBlock();

// A kernel must have been loaded by cudaFuncGetAttributes.
bool IsLoaded(const void* kernel);
cudaError_t Launch(dim3 grid, dim3 block, cudaStream_t stream, std::function<void()> thread);

template <typename T>
T Shuffle(uint32_t mask, T value, uint32_t source) {
  using Bits = std::conditional_t<sizeof(T) == sizeof(uint64_t), uint64_t, uint32_t>;
  return std::bit_cast<T>(
      static_cast<Bits>(MeetWarp(WarpOperation::kShuffle, mask, std::bit_cast<Bits>(value))[source % 32]));
}

}  // namespace kvtrie::emulation

template <typename Args>
cudaError_t cudaLaunchKernel(void (*kernel)(Args), dim3 grid, dim3 block, void** arguments, size_t /*shared*/,
                             cudaStream_t stream) {
  if (!kvtrie::emulation::IsLoaded(reinterpret_cast<const void*>(kernel))) return cudaErrorInvalidValue;
  return kvtrie::emulation::Launch(grid, block, stream,
                                   [kernel, args = *static_cast<Args*>(*arguments)] { kernel(args); });
}

inline void __syncthreads() { kvtrie::emulation::MeetBlock(); }
inline void __syncwarp() { MeetWarp(kvtrie::emulation::WarpOperation::kSync, 0xFFFFFFFF, 0); }
uint32_t __ballot_sync(uint32_t mask, int choice);

template <typename T>
T __shfl_sync(uint32_t mask, T value, int source) {
  return kvtrie::emulation::Shuffle(mask, value, static_cast<uint32_t>(source));
}

template <typename T>
T __shfl_xor_sync(uint32_t mask, T value, int apart) {
  return kvtrie::emulation::Shuffle(mask, value, threadIdx.x ^ static_cast<uint32_t>(apart));
}

template <typename T>
T __shfl_up_sync(uint32_t mask, T value, uint32_t apart) {
  return kvtrie::emulation::Shuffle(mask, value, threadIdx.x - (threadIdx.x % 32 < apart ? 0 : apart));
}

// Threads take turns only at the operations above.
inline void atomicOr(uint32_t* word, uint32_t bits) { *word |= bits; }
inline void atomicMax(unsigned long long* word, unsigned long long value) { *word = std::max(*word, value); }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t chosen = 0;
  for (uint32_t byte = 0; byte < 4; ++byte)
    chosen |= static_cast<uint32_t>((low | uint64_t{high} << 32) >> 8 * (selector >> 4 * byte & 7) & 0xFF) << 8 * byte;
  return chosen;
}

inline int __popc(uint32_t bits) { return std::popcount(bits); }
inline int __popcll(uint64_t bits) { return std::popcount(bits); }
inline int __ffs(int bits) { return bits == 0 ? 0 : std::countr_zero(static_cast<uint32_t>(bits)) + 1; }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline int __float2int_rn(float value) { return static_cast<int>(std::nearbyint(value)); }
inline float __fmul_rn(float left, float right) { return left * right; }
inline float __frcp_rn(float value) { return 1 / value; }

inline void sincospif(float halves, float* sine, float* cosine) {
  *sine = static_cast<float>(std::sin(halves * std::numbers::pi));
  *cosine = static_cast<float>(std::cos(halves * std::numbers::pi));
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming, performance-enum-size)
