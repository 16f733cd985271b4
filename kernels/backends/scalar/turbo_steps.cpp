#include "kernels/backends/scalar/turbo_steps.h"

#include <cmath>
#include <numeric>

namespace kvtrie::scalar {
namespace {

class ReferenceTurbo final : public TurboOps {
 public:
  void SumSquares(MatrixView<const float> vectors, float* sums) const override {
    for (size_t row = 0; row < vectors.rows; ++row) {
      const float* vector = vectors.Row(row);
      sums[row] = std::inner_product(vector, vector + vectors.columns, vector, 0.0F);
    }
  }

  void Mix(const float* gains, MatrixView<const float> from, MatrixView<float> to) const override {
    const size_t half = from.columns / 2;
    const size_t odd = from.columns % 2;
    for (size_t row = 0; row < from.rows; ++row) {
      const float* in = from.Row(row);
      float* out = to.Row(row);
      if (odd != 0) out[0] = in[2 * half] * gains[2 * half];
      for (size_t pair = 0; pair < half; ++pair) {
        const float x = in[pair] * gains[pair];
        const float y = in[half + pair] * gains[half + pair];
        out[odd + 2 * pair] = x + y;
        out[odd + 2 * pair + 1] = x - y;
      }
    }
  }

  void Unmix(const float* gains, MatrixView<const float> from, MatrixView<float> to) const override {
    const size_t half = from.columns / 2;
    const size_t odd = from.columns % 2;
    for (size_t row = 0; row < from.rows; ++row) {
      const float* in = from.Row(row);
      float* out = to.Row(row);
      if (odd != 0) out[2 * half] = in[0] * gains[2 * half];
      for (size_t pair = 0; pair < half; ++pair) {
        const float sum = in[odd + 2 * pair];
        const float difference = in[odd + 2 * pair + 1];
        out[pair] = (sum + difference) * gains[pair];
        out[half + pair] = (sum - difference) * gains[half + pair];
      }
    }
  }

  void Quantise(std::span<const float> magnitudes, MatrixView<const float> vectors, const float* row_gains,
                uint8_t* codes) const override {
    for (size_t row = 0; row < vectors.rows; ++row) {
      for (size_t column = 0; column < vectors.columns; ++column) {
        const float value = vectors.Row(row)[column] * row_gains[row];
        size_t code = value < 0 ? magnitudes.size() : 0;
        for (size_t level = 1; level < magnitudes.size(); ++level) {
          if (std::abs(value) > (magnitudes[level - 1] + magnitudes[level]) / 2) ++code;
        }
        *codes++ = static_cast<uint8_t>(code);
      }
    }
  }

  void Dequantise(std::span<const float> magnitudes, const uint8_t* codes, const float* row_scales,
                  MatrixView<float> vectors) const override {
    for (size_t row = 0; row < vectors.rows; ++row) {
      for (size_t column = 0; column < vectors.columns; ++column) {
        const size_t code = *codes++;
        const float level = code < magnitudes.size() ? magnitudes[code] : -magnitudes[code - magnitudes.size()];
        vectors.Row(row)[column] = level * row_scales[row];
      }
    }
  }
};

}  // namespace

const TurboOps& ReferenceTurboOps() {
  static const ReferenceTurbo kOps;
  return kOps;
}

}  // namespace kvtrie::scalar
