// Eight neighbouring columns of a group, which one thread moves with the widest loads and stores.
#pragma once

#include <type_traits>

#include "kernels/cuda/device/span.cuh"

namespace kvtrie::cuda {

template <typename T>
struct alignas(16) Eight {
  std::array<T, 8> at;
};

// `first` must be aligned to 16 bytes.
template <typename T>
__device__ Eight<T> LoadEight(const T* first) {
  return *reinterpret_cast<const Eight<T>*>(first);
}

// Calls `work` with the dtype as a constant.
template <typename Work>
__device__ void WithDType(DType dtype, const Work& work) {
  using enum DType;
  if (dtype == kBFloat16) return work(std::integral_constant<DType, kBFloat16>());
  if (dtype == kFloat16) return work(std::integral_constant<DType, kFloat16>());
  if (dtype == kFloat8E4M3) return work(std::integral_constant<DType, kFloat8E4M3>());
  if (dtype == kFloat8E5M2) return work(std::integral_constant<DType, kFloat8E5M2>());
  return work(std::integral_constant<DType, kFloat32>());
}

template <DType Type>
__device__ Eight<float> LoadValues(const uint8_t* first) {
  constexpr auto kBytes = static_cast<uint32_t>(ElementBytes(Type));
  const auto elements = *reinterpret_cast<const AdjacentElements<kBytes>*>(first);
  Eight<float> values;
#pragma unroll
  for (uint32_t index = 0; index < 8; ++index) {
    const uint32_t bits = elements.words[index * kBytes / 4] >> index * kBytes % 4 * 8;
    values.at[index] = ValueOf(bits & 0xFFFFFFFF >> (32 - 8 * kBytes), Type);
  }
  return values;
}

template <DType Type>
__device__ void StoreValues(const Eight<float>& values, void* first) {
  constexpr auto kBytes = static_cast<uint32_t>(ElementBytes(Type));
  AdjacentElements<kBytes> elements{};
#pragma unroll
  for (uint32_t index = 0; index < 8; ++index)
    elements.words[index * kBytes / 4] |= BitsOf(values.at[index], Type) << index * kBytes % 4 * 8;
  *static_cast<AdjacentElements<kBytes>*>(first) = elements;
}

// Only fp8 has scales.
template <DType Type>
__device__ Eight<float> ScaleOctet(Eight<float> values, float factor) {
  if constexpr (ElementBytes(Type) == 1) {
#pragma unroll
    for (uint32_t index = 0; index < 8; ++index) values.at[index] *= factor;
  }
  return values;
}

// TurnValue for a regular octet that begins with `column`. `load(apart)` gives the octet that lies so far from it.
template <typename Load>
__device__ Eight<float> TurnOctet(const Column& column, const Turn* turns, float direction, const Load& load) {
  const Eight<float> own = load(0);
  Eight<float> turned = own;
  if (column.apart == 1) {
#pragma unroll
    for (uint32_t index = 0; index < 8; ++index) {
      turned.at[index] = TurnValue({.apart = index % 2 == 0 ? 1 : -1}, turns[column.pair + index / 2], direction,
                                   own.at[index], own.at[index ^ 1]);
    }
  } else if (column.apart != 0) {
    const Eight<float> other = load(column.apart);
#pragma unroll
    for (uint32_t index = 0; index < 8; ++index)
      turned.at[index] = TurnValue(column, turns[column.pair + index], direction, own.at[index], other.at[index]);
  }
  return turned;
}

// The thread's octet, and its block's tile of rows.
struct OctetTile {
  __device__ OctetTile(const GroupTables& group, const Frame& frame, uint32_t all_rows)
      : end(Min(first + 8, group.own_width)), rows(Min(all_rows - Min(first_row, all_rows), kTileRows)) {
    if (first >= end || rows == 0 || group.regular[ThreadInGrid()] == 0) return;
    column = group.own[first];
    slot = frame.slots[column.slot];
  }

  // Otherwise its columns go one by one.
  [[nodiscard]] __device__ bool is_whole() const { return slot.has_octets; }

  uint32_t first = 8 * ThreadInGrid();
  uint32_t end;
  uint32_t first_row = blockIdx.z * kTileRows;
  uint32_t rows;
  Column column;  // These two only if it is whole.
  Slot slot;
};

}  // namespace kvtrie::cuda
