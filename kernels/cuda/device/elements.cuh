// The elements of a view, as bits and as floats.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <array>

#include "kernels/cuda/device/warp.cuh"

namespace kvtrie::cuda {

__device__ inline RowPlace PlaceOf(const Frame& frame, const Slot& slot, uint32_t row) {
  return frame.places[row * frame.tables + slot.table];
}

__device__ inline uint8_t* RowAt(const Slot& slot, RowPlace place) {
  return slot.data + place.page * slot.page_stride + place.offset * slot.token_stride;
}

__device__ inline uint8_t* ElementAt(const Slot& slot, RowPlace place, uint32_t dim) {
  return RowAt(slot, place) + dim * slot.dim_stride;
}

// Eight of a slot that has octets.
template <uint32_t Bytes>
struct alignas(Bytes == 1 ? 8 : 16) AdjacentElements {
  std::array<uint32_t, size_t{2} * Bytes> words;
};

__device__ inline uint32_t LoadElementBits(const uint8_t* element, uint32_t bytes) {
  if (bytes == 2) return *reinterpret_cast<const uint16_t*>(element);
  return bytes == 1 ? *element : *reinterpret_cast<const uint32_t*>(element);
}

__device__ inline void StoreElementBits(uint8_t* element, uint32_t bits, uint32_t bytes) {
  if (bytes == 2) {
    *reinterpret_cast<uint16_t*>(element) = static_cast<uint16_t>(bits);
  } else if (bytes == 1) {
    *element = static_cast<uint8_t>(bits);
  } else {
    *reinterpret_cast<uint32_t*>(element) = bits;
  }
}

__device__ inline uint16_t HalfBits(float value) { return __half_as_ushort(__float2half_rn(value)); }
__device__ inline float FromHalfBits(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
__device__ inline uint16_t BFloatBits(float value) { return __bfloat16_as_ushort(__float2bfloat16_rn(value)); }

__device__ inline __nv_fp8_interpretation_t Float8Kind(DType dtype) {
  return dtype == DType::kFloat8E4M3 ? __NV_E4M3 : __NV_E5M2;
}

__device__ inline float ValueOf(uint32_t bits, DType dtype) {
  if (dtype == DType::kBFloat16) return __uint_as_float(bits << 16);
  if (dtype == DType::kFloat32) return __uint_as_float(bits);
  if (dtype == DType::kFloat16) return FromHalfBits(static_cast<uint16_t>(bits));
  return FromHalfBits(__nv_cvt_fp8_to_halfraw(static_cast<uint8_t>(bits), Float8Kind(dtype)).x);
}

// It saturates, as StoreElement does.
__device__ inline uint32_t BitsOf(float value, DType dtype) {
  if (dtype == DType::kBFloat16) return BFloatBits(value);
  if (dtype == DType::kFloat32) return __float_as_uint(value);
  if (dtype == DType::kFloat16) return HalfBits(Clamp(value, -kFloat16Max, kFloat16Max));
  return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, Float8Kind(dtype));
}

__device__ inline float LoadValue(const Batch& batch, const uint8_t* element) {
  return ValueOf(LoadElementBits(element, batch.element_bytes), batch.dtype);
}

__device__ inline void StoreValue(const Batch& batch, uint8_t* element, float value) {
  StoreElementBits(element, BitsOf(value, batch.dtype), batch.element_bytes);
}

// Between an element of a view and its unaligned place in a payload.
__device__ inline void PackElement(const uint8_t* element, uint8_t* packed, uint32_t bytes) {
  const uint32_t bits = LoadElementBits(element, bytes);
  for (uint32_t byte = 0; byte < bytes; ++byte) packed[byte] = static_cast<uint8_t>(bits >> 8 * byte);
}

__device__ inline void UnpackElement(const uint8_t* packed, uint8_t* element, uint32_t bytes) {
  uint32_t bits = 0;
  for (uint32_t byte = 0; byte < bytes; ++byte) bits |= uint32_t{packed[byte]} << 8 * byte;
  StoreElementBits(element, bits, bytes);
}

// One warp moves one row of a slot, between the view and elements that lie as [row][dim].
__device__ inline void PackRow(const Frame& frame, const Slot& slot, uint32_t row, uint8_t* packed, uint32_t bytes) {
  const RowPlace place = PlaceOf(frame, slot, row);
  for (uint32_t dim = Lane(); dim < slot.dim; dim += kWarpThreads)
    PackElement(ElementAt(slot, place, dim), packed + (size_t{row} * slot.dim + dim) * bytes, bytes);
}

__device__ inline void UnpackRow(const uint8_t* packed, const Frame& frame, const Slot& slot, uint32_t row,
                                 uint32_t bytes) {
  const RowPlace place = PlaceOf(frame, slot, row);
  for (uint32_t dim = Lane(); dim < slot.dim && place.page != kNoPage; dim += kWarpThreads)
    UnpackElement(packed + (size_t{row} * slot.dim + dim) * bytes, ElementAt(slot, place, dim), bytes);
}

}  // namespace kvtrie::cuda
