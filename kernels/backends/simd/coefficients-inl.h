// Between coefficients and symbols. scalar::History defines the arithmetic.

HWY_INLINE FloatVector Bounded(FloatVector values, int32_t bound) {
  const FloatVector most = Splat(static_cast<float>(bound));
  return hn::IfThenElse(hn::Gt(values, hn::Neg(most)), hn::Min(values, most), hn::Neg(most));
}

HWY_INLINE IntVector Rescaled(IntVector values, FloatVector scale, int32_t bound) {
  return hn::NearestInt(Bounded(ToFloats(values) * scale, bound));
}

HWY_INLINE IntVector Bounded(IntVector values, int32_t bound) { return hn::Clamp(values, Splat(-bound), Splat(bound)); }

// Rows of novelty, and after them the running sums.
inline MatrixView<int32_t> StartHistory(size_t rows, size_t columns) {
  thread_local MatrixBuffer<int32_t> buffer;
  const MatrixView<int32_t> history = buffer.Shape(rows + 1, columns, columns + 16);
  std::fill_n(history.Row(rows), columns, 0);
  return history;
}

// One token's view of the history.
class RowHistory {
 public:
  HWY_INLINE RowHistory(const CoefficientPlan& plan, size_t row, MatrixView<int32_t> history)
      : token_(plan.tokens[row]),
        taps_(plan.taps.Rows(size_t{token_.match_length} * predictive::kContexts, predictive::kContexts)),
        chain_sums_(plan.chain_sums.Row(row)),
        chain_scale_(plan.chain_scale),
        own_(history.Row(row)),
        before_(history.Row(row > 0 ? row - 1 : 0)),
        match_(history.Row(token_.match)),
        running_sums_(history.Row(plan.tokens.size())),
        before_columns_(row > 0 ? plan.tokens[row - 1].columns : 0),
        match_columns_(token_.match_length > 0 ? plan.tokens[token_.match].columns : 0),
        reciprocal_(1.0F / static_cast<float>(token_.quarter)) {}

  [[nodiscard]] HWY_INLINE size_t columns() const { return token_.columns; }

  [[nodiscard]] HWY_INLINE IntVector Chained(size_t column) const {
    return Rescaled(Get(chain_sums_ + column), Get(chain_scale_ + column), predictive::kMaxTicks);
  }

  [[nodiscard]] HWY_INLINE IntVector Guess(size_t column, IntVector chained) const {
    IntVector sum = Average(column) * Get(taps_.Row(1) + column);
    if (column < before_columns_) sum += Get(before_ + column) * Get(taps_.Row(0) + column);
    if (column < match_columns_) sum += Get(match_ + column) * Get(taps_.Row(2) + column);
    return Rescaled(chained + hn::ShiftRight<predictive::kTapBits>(sum), Splat(reciprocal_), predictive::kMaxQuarters);
  }

  [[nodiscard]] HWY_INLINE IntVector Record(size_t column, IntVector chained, IntVector guess,
                                            IntVector symbols) const {
    static_assert(predictive::kQuartersPerStep == 4);
    const IntVector quarters = Bounded(guess + hn::ShiftLeft<2>(symbols), predictive::kMaxQuarters);
    const IntVector novelty = Bounded(quarters * Splat(token_.quarter) - chained, predictive::kMaxTicks);
    Put(Get(running_sums_ + column) + novelty - Average(column), running_sums_ + column);
    Put(novelty, own_ + column);
    return quarters;
  }

 private:
  [[nodiscard]] HWY_INLINE IntVector Average(size_t column) const {
    return hn::ShiftRight<predictive::kAverageBits>(Get(running_sums_ + column));
  }

  TokenPlan token_;
  MatrixView<const int8_t> taps_;
  const int32_t* chain_sums_;
  const float* chain_scale_;
  int32_t* own_;
  const int32_t* before_;
  const int32_t* match_;
  int32_t* running_sums_;
  size_t before_columns_;
  size_t match_columns_;
  float reciprocal_;
};

inline void Quantise(const CoefficientPlan& plan, const ScaledSums coefficients, MatrixView<int16_t> symbols,
                     MatrixView<int16_t> quarters, float* errors) {
  const MatrixView<int32_t> rows = StartHistory(plan.tokens.size(), quarters.columns);
  for (size_t row = 0; row < plan.tokens.size(); ++row) {
    const RowHistory history(plan, row, rows);
    FloatVector squares = Splat(0.0F);
    for (size_t column = 0; column < history.columns(); column += kWidth) {
      const FloatVector coefficient = Scaled(coefficients, row, column);
      const IntVector chained = history.Chained(column);
      const IntVector guess = history.Guess(column, chained);
      const FloatVector steps = (Bounded(coefficient, predictive::kMaxQuarters) - ToFloats(guess)) *
                                Splat(1.0F / predictive::kQuartersPerStep);
      const IntVector symbol = hn::NearestInt(steps);
      const IntVector rebuilt = history.Record(column, chained, guess, symbol);
      Put(symbol, symbols.Row(row) + column);
      Put(rebuilt, quarters.Row(row) + column);
      const FloatVector error = coefficient - ToFloats(rebuilt);
      squares = hn::MulAdd(error, error, squares);
    }
    errors[row] = Total(squares);
  }
}

inline void Dequantise(const CoefficientPlan& plan, MatrixView<const int16_t> symbols, MatrixView<int16_t> quarters) {
  const MatrixView<int32_t> rows = StartHistory(plan.tokens.size(), quarters.columns);
  for (size_t row = 0; row < plan.tokens.size(); ++row) {
    const RowHistory history(plan, row, rows);
    for (size_t column = 0; column < history.columns(); column += kWidth) {
      const IntVector chained = history.Chained(column);
      Put(history.Record(column, chained, history.Guess(column, chained), Get(symbols.Row(row) + column)),
          quarters.Row(row) + column);
    }
  }
}

inline void Chain(std::span<const TokenPlan> tokens, MatrixView<const int16_t> quarters, const float* gains,
                  MatrixView<int16_t> out) {
  for (size_t row = 0; row < tokens.size(); ++row) {
    const size_t sent = std::min<size_t>(tokens[row].columns, out.columns);
    const IntVector quarter = Splat(tokens[row].quarter);
    for (size_t column = 0; column < sent; column += kWidth) {
      Put(Rescaled(Get(quarters.Row(row) + column) * quarter, Get(gains + column), predictive::kMaxChained),
          out.Row(row) + column);
    }
    std::fill(out.Row(row) + sent, out.Row(row) + out.columns, int16_t{0});
  }
}

inline void Shrink(MatrixView<const int16_t> quarters, MatrixView<int16_t> out) {
  constexpr int kBits = predictive::kRefinementBits;
  for (size_t row = 0; row < out.rows; ++row) {
    for (size_t column = 0; column < out.columns; column += kWidth) {
      Put(hn::ShiftRight<kBits>(Get(quarters.Row(row) + column) + Splat(1 << (kBits - 1))), out.Row(row) + column);
    }
  }
}

inline float WeighEnergy(const int16_t* symbols, std::span<const float> weights) {
  FloatVector energy = Splat(0.0F);
  for (size_t column = 0; column < weights.size(); column += kWidth) {
    const FloatVector symbol = ToFloats(Get(symbols + column));
    energy = hn::MulAdd(Get(&weights[column]) * symbol, symbol, energy);
  }
  return Total(energy);
}

inline size_t FindBest(const int32_t* sums, std::span<const int32_t> penalty) {
  size_t best = 0;
  const auto consider = [&](size_t begin, size_t end) {
    for (size_t index = begin; index < end; ++index) {
      if (sums[index] - penalty[index] > sums[best] - penalty[best]) best = index;
    }
  };
  size_t first = 0;
  for (; first + kWidth <= penalty.size(); first += kWidth) {
    const auto better = hn::Gt(Get(sums + first) - Get(&penalty[first]), Splat(sums[best] - penalty[best]));
    if (!hn::AllFalse(Ints(), better)) consider(first, first + kWidth);
  }
  consider(first, penalty.size());
  return best;
}
