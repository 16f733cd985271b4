// The bits of each value that lie below its rung. `counts` are those that LadderOps gives.
#pragma once

#include <span>

#include "kernels/format/bits.h"
#include "kernels/format/ladder.h"

namespace kvtrie::ladder {

void WriteLowBits(Precision precision, std::span<const float> values, const int32_t* floors, const int32_t* counts,
                  BitWriter& writer);

// Fills in values whose low bits are zero.
void ReadLowBits(Precision precision, BitReader& reader, const int32_t* floors, const int32_t* counts,
                 std::span<float> values);

}  // namespace kvtrie::ladder
