// The prediction of coefficients from earlier tokens. It is all integers, so every decoder rebuilds the same values.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "kernels/backend/backend.h"

namespace kvtrie::scalar {

// Contexts count sixty-fourths of the quality's step, so that tokens of different levels compare.
class History {
 public:
  History(const CoefficientPlan& plan, MatrixView<int16_t> quarters)
      : plan_(plan), quarters_(quarters), running_sums_(quarters.columns) {}

  // The token before, the running average and the latest repeat. Rows must be recorded in order up to this one.
  [[nodiscard]] std::array<int32_t, predictive::kContexts> Contexts(size_t row, size_t column) const {
    const TokenPlan& token = plan_.tokens[row];
    return {row > 0 ? Rebuilt(row - 1, column) : 0, running_sums_[column] >> predictive::kAverageBits,
            token.match_length > 0 ? Rebuilt(token.match, column) : 0};
  }

  // In quarters of this token's step.
  [[nodiscard]] int32_t Guess(size_t row, size_t column) const {
    const TokenPlan& token = plan_.tokens[row];
    size_t tap_row = size_t{token.match_length} * predictive::kContexts;
    int32_t sum = 0;
    for (const int32_t context : Contexts(row, column)) sum += context * plan_.taps.Row(tap_row++)[column];
    const int32_t half = 1 << (predictive::kReciprocalBits - 1);
    return Clamp(((sum >> predictive::kTapBits) * token.reciprocal() + half) >> predictive::kReciprocalBits);
  }

  void Record(size_t row, size_t column, int32_t guess, int32_t symbol) {
    quarters_.Row(row)[column] = static_cast<int16_t>(Clamp(guess + symbol * predictive::kQuartersPerStep));
    running_sums_[column] += Rebuilt(row, column) - (running_sums_[column] >> predictive::kAverageBits);
  }

  void ClearUnsent(size_t row) {
    std::fill(quarters_.Row(row) + plan_.tokens[row].columns, quarters_.Row(row) + quarters_.columns, int16_t{0});
  }

 private:
  static int32_t Clamp(int32_t quarters) {
    return std::clamp(quarters, -predictive::kMaxQuarters, predictive::kMaxQuarters);
  }

  [[nodiscard]] int32_t Rebuilt(size_t row, size_t column) const {
    return quarters_.Row(row)[column] * plan_.tokens[row].sixteenths;
  }

  CoefficientPlan plan_;
  MatrixView<int16_t> quarters_;
  std::vector<int32_t> running_sums_;
};

}  // namespace kvtrie::scalar
