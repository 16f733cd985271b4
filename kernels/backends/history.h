// The prediction of coefficients from earlier groups and earlier tokens. Every decoder rebuilds the same integers.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "kernels/backends/backend.h"

namespace kvtrie::scalar {

// A NaN becomes the lower bound.
inline float Bounded(float value, int32_t bound) {
  const auto most = static_cast<float>(bound);
  return value > -most ? std::min(value, most) : -most;
}

// One IEEE 754 product, which is the same on every machine.
inline int32_t Rescaled(int32_t value, float scale, int32_t bound) {
  return static_cast<int32_t>(std::nearbyint(Bounded(static_cast<float>(value) * scale, bound)));
}

// Keeps each token's novelty: its coefficients less their prediction from earlier groups, in ticks.
class History {
 public:
  History(const CoefficientPlan& plan, size_t columns)
      : plan_(plan), columns_(columns), novelty_(plan.tokens.size() * columns), running_sums_(columns) {}

  [[nodiscard]] int32_t Chained(size_t row, size_t column) const {
    return Rescaled(plan_.chain_sums.Row(row)[column], plan_.chain_scale[column], predictive::kMaxTicks);
  }

  // The token before, the running average and the latest repeat. Rows must be recorded in order up to this one.
  [[nodiscard]] std::array<int32_t, predictive::kContexts> Contexts(size_t row, size_t column) const {
    const TokenPlan& token = plan_.tokens[row];
    return {row > 0 ? novelty_[(row - 1) * columns_ + column] : 0, running_sums_[column] >> predictive::kAverageBits,
            token.match_length > 0 ? novelty_[token.match * columns_ + column] : 0};
  }

  // In quarters of this token's step.
  [[nodiscard]] int32_t Guess(size_t row, size_t column) const {
    const TokenPlan& token = plan_.tokens[row];
    size_t tap_row = size_t{token.match_length} * predictive::kContexts;
    int32_t sum = 0;
    for (const int32_t context : Contexts(row, column)) sum += context * plan_.taps.Row(tap_row++)[column];
    return Rescaled(Chained(row, column) + (sum >> predictive::kTapBits), 1.0F / static_cast<float>(token.quarter),
                    predictive::kMaxQuarters);
  }

  // Returns the coefficient in quarters.
  int16_t Record(size_t row, size_t column, int32_t guess, int32_t symbol) {
    using predictive::kMaxQuarters;
    using predictive::kMaxTicks;
    const int32_t quarters = std::clamp(guess + symbol * predictive::kQuartersPerStep, -kMaxQuarters, kMaxQuarters);
    const int32_t novelty = novelty_[row * columns_ + column] =
        std::clamp(quarters * plan_.tokens[row].quarter - Chained(row, column), -kMaxTicks, kMaxTicks);
    running_sums_[column] += novelty - (running_sums_[column] >> predictive::kAverageBits);
    return static_cast<int16_t>(quarters);
  }

 private:
  CoefficientPlan plan_;
  size_t columns_;
  std::vector<int32_t> novelty_;
  std::vector<int32_t> running_sums_;
};

}  // namespace kvtrie::scalar
