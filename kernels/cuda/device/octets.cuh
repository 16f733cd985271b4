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

// BitsOf for two elements, in one instruction.
template <DType Type>
__device__ uint32_t BitsOfTwo(float first, float second) {
  if constexpr (Type == DType::kBFloat16) {
    const __nv_bfloat162 both = __floats2bfloat162_rn(first, second);
    return *reinterpret_cast<const uint32_t*>(&both);
  } else if constexpr (Type == DType::kFloat16) {
    const __half2 both =
        __floats2half2_rn(Clamp(first, -kFloat16Max, kFloat16Max), Clamp(second, -kFloat16Max, kFloat16Max));
    return *reinterpret_cast<const uint32_t*>(&both);
  } else {
    return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, Float8Kind(Type));
  }
}

template <DType Type>
__device__ void StoreValues(const Eight<float>& values, void* first) {
  constexpr auto kBytes = static_cast<uint32_t>(ElementBytes(Type));
  if constexpr (Type == DType::kFloat32) {
    *static_cast<Eight<float>*>(first) = values;
  } else {
    AdjacentElements<kBytes> elements{};
#pragma unroll
    for (uint32_t index = 0; index < 8; index += 2)
      elements.words[index * kBytes / 4] |= BitsOfTwo<Type>(values.at[index], values.at[index + 1])
                                            << index * kBytes % 4 * 8;
    *static_cast<AdjacentElements<kBytes>*>(first) = elements;
  }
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

// The thread's two octets, and its block's `Rows` rows. Blocks count the tiles of rows first.
template <uint32_t Rows>
struct OctetTile {
  static constexpr uint32_t kTiles = kBlockTokens / Rows;

  // A thread may make one only if it has a pair.
  static __device__ uint32_t PairIndex() { return blockIdx.x / kTiles * kBlockThreads + threadIdx.x; }

  __device__ OctetTile(const GroupTables& group, const Frame& frame, uint32_t all_rows)
      : pair(group.octet_pairs[PairIndex()]), rows(Min(all_rows - Min(first_row, all_rows), Rows)) {
    if (pair.turning == Turning::kIrregular || rows == 0) return;
    first = group.own[pair.first];
    second = group.own[pair.second];
    slot = frame.slots[first.slot];
  }

  // Otherwise its columns go one by one.
  [[nodiscard]] __device__ bool is_whole() const { return slot.has_octets; }

  template <typename Visit>
  __device__ void ForEachColumn(uint32_t own_width, const Visit& visit) const {
    for (uint32_t index = 0; index < (pair.first == pair.second ? 8 : 16); ++index) {
      const uint32_t column = (index < 8 ? pair.first : pair.second) + index % 8;
      if (column < own_width) visit(column);
    }
  }

  // Calls `work` with the dtype and the turning as constants.
  template <typename Work>
  __device__ void Specialise(DType dtype, const Work& work) const {
    const auto with_dtype = [&](auto type) {
      using enum Turning;
      if (pair.turning == kNone) return work(type, std::integral_constant<Turning, kNone>());
      if (pair.turning == kHalves) return work(type, std::integral_constant<Turning, kHalves>());
      return work(type, std::integral_constant<Turning, kNeighbours>());
    };
    using enum DType;
    if (dtype == kBFloat16) return with_dtype(std::integral_constant<DType, kBFloat16>());
    if (dtype == kFloat16) return with_dtype(std::integral_constant<DType, kFloat16>());
    if (dtype == kFloat8E4M3) return with_dtype(std::integral_constant<DType, kFloat8E4M3>());
    if (dtype == kFloat8E5M2) return with_dtype(std::integral_constant<DType, kFloat8E5M2>());
    return with_dtype(std::integral_constant<DType, kFloat32>());
  }

  // Applies RoPE to both octets, or undoes it. `turns` is the row's, from the first octet's first on.
  template <Turning How, bool Undo>
  __device__ void TurnOctets(const Turn* turns, Eight<float>& one, Eight<float>& other) const {
    const auto turn_four = [](const Turn* from, const auto& value_of) {
      const Eight<float> by = LoadEight(reinterpret_cast<const float*>(from));
#pragma unroll
      for (size_t index = 0; index < 4; ++index) {
        float& x = value_of(index, Undo ? 1 : 0);
        float& y = value_of(index, Undo ? 0 : 1);
        const float turned = fmaf(x, by.at[2 * index], -y * by.at[2 * index + 1]);
        y = y * by.at[2 * index] + x * by.at[2 * index + 1];
        x = turned;
      }
    };
    if constexpr (How == Turning::kHalves) {
      turn_four(turns, [&](size_t index, size_t side) -> float& { return (side == 0 ? one : other).at[index]; });
      turn_four(turns + 4,
                [&](size_t index, size_t side) -> float& { return (side == 0 ? one : other).at[4 + index]; });
    } else if constexpr (How == Turning::kNeighbours) {
      turn_four(turns, [&](size_t index, size_t side) -> float& { return one.at[2 * index + side]; });
      turn_four(turns + (second.pair - first.pair),
                [&](size_t index, size_t side) -> float& { return other.at[2 * index + side]; });
    }
  }

  OctetPair pair;
  uint32_t first_row = blockIdx.x % kTiles * Rows;
  uint32_t rows;
  Column first;  // These three only if it is whole.
  Column second;
  Slot slot;
};

}  // namespace kvtrie::cuda
