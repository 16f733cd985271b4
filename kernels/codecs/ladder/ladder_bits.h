// The bits of each value that lie below its rung. `counts` are those that LadderOps gives.
#pragma once

#include <span>

#include "kernels/format/bits.h"
#include "kernels/format/ladder.h"

namespace kvtrie::ladder {

// The longest that one value writes: a gap, an exponent and a float's fraction.
inline constexpr size_t kMostLowBytes = 6;

// Of one row, as LadderOps takes and gives them.
struct LowBits {
  const int32_t* floors = nullptr;
  int32_t* counts = nullptr;
  uint32_t* bits = nullptr;
};

void WriteLowBits(Precision precision, std::span<const float> values, LowBits low, BitWriter& stream);

// It completes the values below the first rung. The others' bits are left for LadderOps::FillIn.
void ReadLowBits(Precision precision, BitReader& stream, LowBits low, std::span<float> values);

}  // namespace kvtrie::ladder
