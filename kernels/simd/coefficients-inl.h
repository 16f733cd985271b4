// Between coefficients and symbols. scalar::History defines the arithmetic.

// One token's view of the history.
class RowHistory {
 public:
  HWY_INLINE RowHistory(const CoefficientPlan& plan, size_t row, MatrixView<int16_t> quarters, int32_t* running_sums)
      : token_(plan.tokens[row]),
        taps_(plan.taps.Rows(size_t{token_.match_length} * predictive::kContexts, predictive::kContexts)),
        own_(quarters.Row(row)),
        before_(quarters.Row(row > 0 ? row - 1 : 0)),
        match_(quarters.Row(token_.match)),
        running_sums_(running_sums),
        before_step_(row > 0 ? plan.tokens[row - 1].sixteenths : 0),
        match_step_(token_.match_length > 0 ? plan.tokens[token_.match].sixteenths : 0),
        reciprocal_(token_.reciprocal()) {
    std::fill(own_ + token_.columns, own_ + quarters.columns, int16_t{0});
  }

  [[nodiscard]] HWY_INLINE size_t columns() const { return token_.columns; }

  [[nodiscard]] HWY_INLINE IntVector Guess(size_t column) const {
    const IntVector sum = Get(before_ + column) * Splat(before_step_) * Get(taps_.Row(0) + column) +
                          Average(column) * Get(taps_.Row(1) + column) +
                          Get(match_ + column) * Splat(match_step_) * Get(taps_.Row(2) + column);
    const IntVector half = Splat(1 << (predictive::kReciprocalBits - 1));
    return Clamp(hn::ShiftRight<predictive::kReciprocalBits>(
        hn::ShiftRight<predictive::kTapBits>(sum) * Splat(reciprocal_) + half));
  }

  HWY_INLINE void Record(size_t column, IntVector guess, IntVector symbols) const {
    static_assert(predictive::kQuartersPerStep == 4);
    const IntVector quarters = Clamp(guess + hn::ShiftLeft<2>(symbols));
    Put(Get(running_sums_ + column) + quarters * Splat(token_.sixteenths) - Average(column), running_sums_ + column);
    Put(quarters, own_ + column);
  }

 private:
  static HWY_INLINE IntVector Clamp(IntVector quarters) {
    return hn::Clamp(quarters, Splat(-predictive::kMaxQuarters), Splat(predictive::kMaxQuarters));
  }

  [[nodiscard]] HWY_INLINE IntVector Average(size_t column) const {
    return hn::ShiftRight<predictive::kAverageBits>(Get(running_sums_ + column));
  }

  TokenPlan token_;
  MatrixView<const int8_t> taps_;
  int16_t* own_;
  const int16_t* before_;
  const int16_t* match_;
  int32_t* running_sums_;
  int32_t before_step_;  // Zero where there is no such token, which silences whatever the row holds.
  int32_t match_step_;
  int32_t reciprocal_;
};

inline bool Quantise(const CoefficientPlan& plan, const ScaledSums coefficients, MatrixView<int16_t> symbols,
                     MatrixView<int16_t> quarters) {
  std::vector<int32_t> running_sums(quarters.columns);
  for (size_t row = 0; row < plan.tokens.size(); ++row) {
    const RowHistory history(plan, row, quarters, running_sums.data());
    for (size_t column = 0; column < history.columns(); column += kWidth) {
      const FloatVector coefficient = Scaled(coefficients, row, column);
      if (!hn::AllTrue(Floats(), hn::Le(hn::Abs(coefficient), Splat(float{predictive::kMaxQuarters})))) return false;
      const IntVector guess = history.Guess(column);
      const FloatVector steps = (coefficient - ToFloats(guess)) * Splat(1.0F / predictive::kQuartersPerStep);
      const IntVector symbol = ToInts(steps + hn::CopySignToAbs(Splat(kRoundingOffset), steps));
      Put(symbol, symbols.Row(row) + column);
      history.Record(column, guess, symbol);
    }
  }
  return true;
}

inline void Dequantise(const CoefficientPlan& plan, MatrixView<const int16_t> symbols, MatrixView<int16_t> quarters) {
  std::vector<int32_t> running_sums(quarters.columns);
  for (size_t row = 0; row < plan.tokens.size(); ++row) {
    const RowHistory history(plan, row, quarters, running_sums.data());
    for (size_t column = 0; column < history.columns(); column += kWidth) {
      history.Record(column, history.Guess(column), Get(symbols.Row(row) + column));
    }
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

inline void WeighEnergy(MatrixView<const int16_t> symbols, const float* weights, float* out) {
  for (size_t row = 0; row < symbols.rows; ++row) {
    FloatVector energy = Splat(0.0F);
    for (size_t column = 0; column < symbols.columns; column += kWidth) {
      const FloatVector symbol = ToFloats(Get(symbols.Row(row) + column));
      energy = hn::MulAdd(Get(weights + column) * symbol, symbol, energy);
    }
    out[row] = Total(energy);
  }
}
