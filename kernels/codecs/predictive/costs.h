// What the predictive encoders count an error as. A decoder needs none of it.
#pragma once

#include <cstdint>

#include "common/base/dtype.h"
#include "common/base/quality.h"

namespace kvtrie::predictive {

// What is dropped is lost alike from all tokens of a kind, so attention cannot average it away as it does rounding.
inline constexpr float kDroppedWeight = 2;

// Nor can it average away what is lost from all of a frame's tokens. By the Fisher information, that costs about twice
// as much as independent errors in keys, and twenty times as much in values.
inline constexpr double kSharedWeight = 10;

// A few neighbours are alike in any text, so a short frame shows little of what its tokens share.
inline constexpr uint32_t kDoubtTokens = 32;

// The squared steps of error that one more bit removes, at the quality's own trade: 2 ln 2 / 12.
inline constexpr float kErrorPerBit = 0.1155F;

// Keeps columns that are nearly always zero from ruling a token's energy.
inline constexpr float kVarianceFloor = 0.25F;

// The bound on the logarithm of a token's cost.
inline constexpr int kMostOctaves = 16;

// Profiles are calibrated on 16-bit KV. An fp8 cache rounds what is decoded, and rounds later tokens differently for
// it, which about doubles the KL of `high`. So every token gets the next finer level there. The coarser qualities'
// own error hides that rounding, but for `medium` in float8_e5m2.
constexpr float CostFactor(Quality quality, DType dtype) {
  if (quality == Quality::kMedium) return dtype == DType::kFloat8E5M2 ? 2 : 1;
  return quality == Quality::kHigh && ElementBytes(dtype) == 1 ? 2 : 1;
}

// With more rows stored as they are, little is left to save, and the estimate of the others is not to be trusted.
constexpr uint32_t MostExactRows(uint32_t groups, uint32_t tokens) { return groups * tokens / 8; }

}  // namespace kvtrie::predictive
