#pragma once

#include <cstdint>

#include "kernels/format/matrix.h"

namespace kvtrie::simd {

// What is added to a signed byte to make the unsigned one that x86 multiplies fastest.
inline constexpr int kByteOffset = 128;

// out = left * right + offsets[column], through oneDNN, on the calling thread alone. Exact for seven-bit weights.
void MultiplyBytes(MatrixView<const uint8_t> left, MatrixView<const int8_t> right, const int32_t* offsets,
                   MatrixView<int32_t> out);

}  // namespace kvtrie::simd
