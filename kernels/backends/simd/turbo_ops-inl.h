// TurboOps, a vector of coordinates at a time.

// Where the vector at `index` starts, if the last one steps back to end at `count` and so repeats a few results.
HWY_INLINE size_t SteppedBack(size_t index, size_t count) { return std::min(index, count - kWidth); }

class VectorisedTurbo final : public TurboOps {
 public:
  void SumSquares(MatrixView<const float> vectors, float* sums) const override {
    for (size_t row = 0; row < vectors.rows; ++row) {
      const float* vector = vectors.Row(row);
      FloatVector squares = Splat(0.0F);
      size_t column = 0;
      for (; column + kWidth <= vectors.columns; column += kWidth) {
        squares = hn::MulAdd(Get(vector + column), Get(vector + column), squares);
      }
      sums[row] = Total(squares);
      for (; column < vectors.columns; ++column) sums[row] += vector[column] * vector[column];
    }
  }

  void Mix(const float* gains, MatrixView<const float> from, MatrixView<float> to) const override {
    const size_t half = from.columns / 2;
    const size_t odd = from.columns % 2;
    if (half < kWidth) {
      scalar::ReferenceTurboOps().Mix(gains, from, to);
      return;
    }
    for (size_t index = 0; index < half; index += kWidth) {
      const size_t pair = SteppedBack(index, half);
      const FloatVector x_gain = Get(gains + pair);
      const FloatVector y_gain = Get(gains + half + pair);
      for (size_t row = 0; row < from.rows; ++row) {
        const FloatVector x = Get(from.Row(row) + pair) * x_gain;
        const FloatVector y = Get(from.Row(row) + half + pair) * y_gain;
        hn::StoreInterleaved2(x + y, x - y, Floats(), to.Row(row) + odd + 2 * pair);
      }
    }
    for (size_t row = 0; row < from.rows && odd != 0; ++row) to.Row(row)[0] = from.Row(row)[2 * half] * gains[2 * half];
  }

  void Unmix(const float* gains, MatrixView<const float> from, MatrixView<float> to) const override {
    const size_t half = from.columns / 2;
    const size_t odd = from.columns % 2;
    if (half < kWidth) {
      scalar::ReferenceTurboOps().Unmix(gains, from, to);
      return;
    }
    for (size_t index = 0; index < half; index += kWidth) {
      const size_t pair = SteppedBack(index, half);
      const FloatVector x_gain = Get(gains + pair);
      const FloatVector y_gain = Get(gains + half + pair);
      for (size_t row = 0; row < from.rows; ++row) {
        FloatVector sum;
        FloatVector difference;
        hn::LoadInterleaved2(Floats(), from.Row(row) + odd + 2 * pair, sum, difference);
        Put((sum + difference) * x_gain, to.Row(row) + pair);
        Put((sum - difference) * y_gain, to.Row(row) + half + pair);
      }
    }
    for (size_t row = 0; row < from.rows && odd != 0; ++row) to.Row(row)[2 * half] = from.Row(row)[0] * gains[2 * half];
  }

  void Quantise(std::span<const float> magnitudes, MatrixView<const float> vectors, const float* row_gains,
                uint8_t* codes) const override {
    if (vectors.columns < kWidth) {
      scalar::ReferenceTurboOps().Quantise(magnitudes, vectors, row_gains, codes);
      return;
    }
    const IntVector negative = Splat(static_cast<int32_t>(magnitudes.size()));
    for (size_t row = 0; row < vectors.rows; ++row, codes += vectors.columns) {
      for (size_t index = 0; index < vectors.columns; index += kWidth) {
        const size_t column = SteppedBack(index, vectors.columns);
        const FloatVector values = Get(vectors.Row(row) + column) * Splat(row_gains[row]);
        IntVector code = hn::IfThenElseZero(hn::RebindMask(Ints(), hn::Lt(values, Splat(0.0F))), negative);
        for (size_t level = 1; level < magnitudes.size(); ++level) {
          const auto past = hn::Gt(hn::Abs(values), Splat((magnitudes[level - 1] + magnitudes[level]) / 2));
          code -= hn::VecFromMask(Ints(), hn::RebindMask(Ints(), past));
        }
        Put(code, codes + column);
      }
    }
  }

  void Dequantise(std::span<const float> magnitudes, const uint8_t* codes, const float* row_scales,
                  MatrixView<float> vectors) const override {
    if (vectors.columns < kWidth) {
      scalar::ReferenceTurboOps().Dequantise(magnitudes, codes, row_scales, vectors);
      return;
    }
    const IntVector last = Splat(static_cast<int32_t>(magnitudes.size()) - 1);
    for (size_t row = 0; row < vectors.rows; ++row, codes += vectors.columns) {
      for (size_t index = 0; index < vectors.columns; index += kWidth) {
        const size_t column = SteppedBack(index, vectors.columns);
        const IntVector code = Get(codes + column);
        FloatVector values = Splat(magnitudes[0]);
        for (size_t level = 1; level < magnitudes.size(); ++level) {
          const auto chosen = hn::RebindMask(Floats(), hn::Eq(code & last, Splat(static_cast<int32_t>(level))));
          values = hn::IfThenElse(chosen, Splat(magnitudes[level]), values);
        }
        values = hn::IfThenElse(hn::RebindMask(Floats(), hn::Gt(code, last)), hn::Neg(values), values);
        Put(values * Splat(row_scales[row]), vectors.Row(row) + column);
      }
    }
  }
};
