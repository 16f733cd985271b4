#include "kernels/codecs/ladder/ladder_bits.h"

#include <bit>

#include "kernels/format/ladder_steps.h"

namespace kvtrie::ladder {
namespace {

using scalar::FloatParts;
using scalar::kFloatBias;
using scalar::kFloatFraction;

// The exponent field of a float just below the first rung.
int32_t FieldBelow(int32_t floor) { return floor - 1 + kFloatBias; }

}  // namespace

void WriteLowBits(Precision precision, std::span<const float> values, const int32_t* floors, const int32_t* counts,
                  BitWriter& writer) {
  for (size_t column = 0; column < values.size(); ++column) {
    const auto bits = std::bit_cast<uint32_t>(values[column]);
    if (counts[column] >= 0) {
      const auto places = static_cast<uint32_t>(FloatParts(values[column]).In(floors[column] - counts[column]));
      writer.Write(places & ((1U << counts[column]) - 1), counts[column]);
      continue;
    }
    const uint32_t field = bits >> kFloatFraction & 0xFF;
    const int gap = std::min(FieldBelow(floors[column]) - static_cast<int>(field), kLongestGap);
    writer.Write(1U << gap, gap + 1);
    if (gap == kLongestGap) writer.Write(field, 8);
    writer.Write((bits & 0x7FFFFF) >> (kFloatFraction - precision.fraction_bits), precision.fraction_bits);
  }
}

void ReadLowBits(Precision precision, BitReader& reader, const int32_t* floors, const int32_t* counts,
                 std::span<float> values) {
  for (size_t column = 0; column < values.size(); ++column) {
    auto bits = std::bit_cast<uint32_t>(values[column]);
    if (counts[column] >= 0) {
      const int count = std::min(counts[column], precision.fraction_bits);
      const int place = floors[column] - count + kFloatFraction - FloatParts(values[column]).exponent;
      bits |= reader.Read(count) << (place & 31);
    } else {
      const int gap = std::countr_zero(reader.Peek() | 1U << kLongestGap);
      reader.Read(gap + 1);
      bits |= (gap == kLongestGap ? reader.Read(8) : static_cast<uint32_t>(FieldBelow(floors[column]) - gap))
              << kFloatFraction;
      bits |= reader.Read(precision.fraction_bits) << (kFloatFraction - precision.fraction_bits);
    }
    values[column] = std::bit_cast<float>(bits);
  }
}

}  // namespace kvtrie::ladder
