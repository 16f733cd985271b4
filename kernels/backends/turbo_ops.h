// The operations on vectors of floats that the codec turbo is made of. Each row of a matrix is one vector.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/format/matrix.h"

namespace kvtrie {

// Back ends differ by rounding. No two arrays of one call overlap.
class TurboOps {
 public:
  TurboOps() = default;
  TurboOps(const TurboOps&) = delete;
  TurboOps& operator=(const TurboOps&) = delete;
  virtual ~TurboOps() = default;

  virtual void SumSquares(MatrixView<const float> vectors, float* sums) const = 0;

  // One stage of a turbo::Rotation, and its inverse.
  virtual void Mix(const float* gains, MatrixView<const float> from, MatrixView<float> to) const = 0;
  virtual void Unmix(const float* gains, MatrixView<const float> from, MatrixView<float> to) const = 0;

  // The codes of the levels nearest to each coordinate times its row's gain. Rows of codes have no gaps.
  virtual void Quantise(std::span<const float> magnitudes, MatrixView<const float> vectors, const float* row_gains,
                        uint8_t* codes) const = 0;

  // Each code's level times its row's scale.
  virtual void Dequantise(std::span<const float> magnitudes, const uint8_t* codes, const float* row_scales,
                          MatrixView<float> vectors) const = 0;
};

}  // namespace kvtrie
