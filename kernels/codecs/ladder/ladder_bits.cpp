#include "kernels/codecs/ladder/ladder_bits.h"

#include <bit>

#include "kernels/format/ladder_steps.h"

namespace kvtrie::ladder {
namespace {

using scalar::kFloatBias;
using scalar::kFloatFraction;

// The exponent field of a float just below the first rung.
int32_t FieldBelow(int32_t floor) { return floor - 1 + kFloatBias; }

}  // namespace

void WriteLowBits(Precision precision, std::span<const float> values, LowBits low, BitWriter& stream) {
  BitWriter writer = stream;
  for (size_t column = 0; column < values.size(); ++column) {
    if (low.counts[column] >= 0) [[likely]] {
      writer.Write(low.bits[column], low.counts[column]);
      continue;
    }
    const auto bits = std::bit_cast<uint32_t>(values[column]);
    const uint32_t field = bits >> kFloatFraction & 0xFF;
    const int gap = std::min(FieldBelow(low.floors[column]) - static_cast<int>(field), kLongestGap);
    writer.Write(1U << gap, gap + 1);
    if (gap == kLongestGap) writer.Write(field, 8);
    writer.Write((bits & 0x7FFFFF) >> (kFloatFraction - precision.fraction_bits), precision.fraction_bits);
  }
  stream = writer;
}

void ReadLowBits(Precision precision, BitReader& stream, LowBits low, std::span<float> values) {
  BitReader reader = stream;
  for (size_t column = 0; column < values.size(); ++column) {
    const uint32_t next = low.bits[column] = reader.Peek();
    if (low.counts[column] >= 0) [[likely]] {
      reader.Skip(low.counts[column]);
      continue;
    }
    const int gap = std::countr_zero(next | 1U << kLongestGap);
    reader.Skip(gap + 1);
    auto bits = std::bit_cast<uint32_t>(values[column]);
    bits |= (gap == kLongestGap ? reader.Read(8) : static_cast<uint32_t>(FieldBelow(low.floors[column]) - gap))
            << kFloatFraction;
    bits |= reader.Read(precision.fraction_bits) << (kFloatFraction - precision.fraction_bits);
    values[column] = std::bit_cast<float>(bits);
  }
  stream = reader;
}

}  // namespace kvtrie::ladder
