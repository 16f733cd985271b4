// Products on tensor cores.
#pragma once

#include "kernels/cuda/device/repack.h"

namespace kvtrie::cuda {

// Each output's weights lie side by side. Every pointer and stride of a product is a multiple of 16 bytes.
struct DeviceMatrix {
  const void* data = nullptr;
  Number number = Number::kInt8;
  uint32_t outputs = 0;
  uint32_t inputs = 0;
  uint32_t stride = 0;
  float scale = 1;  // Not for integers.

  [[nodiscard]] DeviceMatrix First(uint32_t output_count, uint32_t input_count) const {
    return {data, number, output_count, input_count, stride, scale};
  }
};

// out[row][output] is the sum over inputs of left[row][input] * right[output][input]: exactly and as int32 for bytes,
// and otherwise as float.
struct Product {
  const void* left = nullptr;
  size_t rows = 0;
  size_t left_stride = 0;
  DeviceMatrix right;
  void* out = nullptr;
  size_t out_stride = 0;
};

}  // namespace kvtrie::cuda
