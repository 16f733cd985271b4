#include "kernels/backends/scalar/byte_steps.h"

#include <algorithm>
#include <bit>

#include "kernels/format/exact.h"

namespace kvtrie::scalar {
namespace {

// Values must come in order, since the first of a byte clears it.
void PutLowBits(uint8_t value, size_t index, PlanesOut planes) {
  for (size_t plane = 0; plane < planes.planes; ++plane) {
    uint8_t& byte = planes.Plane(plane)[index / 8];
    byte = static_cast<uint8_t>((index % 8 == 0 ? 0 : byte) | (value >> plane & 1) << index % 8);
  }
}

uint8_t LowBits(PlanesIn planes, size_t index) {
  int value = 0;
  for (size_t plane = 0; plane < planes.planes; ++plane)
    value |= (planes.Plane(plane)[index / 8] >> index % 8 & 1) << plane;
  return static_cast<uint8_t>(value);
}

uint8_t Reorder(const std::array<uint8_t, 16>& table, uint8_t value) {
  return value < table.size() ? table[value] : value;
}

class ReferenceBytes final : public ByteOps {
 public:
  void SplitElements(std::span<const ElementRun> runs, ElementCount size, uint8_t* lows, uint8_t* tops) const override {
    const size_t top = size.element_bytes - 1;
    size_t split = 0;
    for (const ElementRun run : runs) {
      for (size_t index = 0; index < run.count; ++index, ++split) {
        const uint8_t* element = run.data + index * size.element_bytes;
        for (size_t byte = 0; byte <= top; ++byte) {
          const uint8_t below = element[byte == 0 ? top : byte - 1];
          (byte == top ? tops[split] : lows[byte * size.count + split]) =
              static_cast<uint8_t>(element[byte] << 1 | below >> 7);
        }
      }
    }
  }

  void JoinElements(const uint8_t* lows, const uint8_t* tops, ElementCount size,
                    std::span<const ElementRun> runs) const override {
    const size_t top = size.element_bytes - 1;
    size_t joined = 0;
    const auto rotated = [&](size_t byte) { return byte == top ? tops[joined] : lows[byte * size.count + joined]; };
    for (const ElementRun run : runs) {
      for (size_t index = 0; index < run.count; ++index, ++joined) {
        uint8_t* element = run.data + index * size.element_bytes;
        for (size_t byte = 0; byte <= top; ++byte) {
          element[byte] = static_cast<uint8_t>(rotated(byte) >> 1 | rotated(byte == top ? 0 : byte + 1) << 7);
        }
      }
    }
  }

  void PeelBits(uint8_t* values, PlanesOut planes) const override { scalar::PeelBits(values, 0, planes); }
  void RestoreBits(PlanesIn planes, uint8_t* values) const override { scalar::RestoreBits(planes, 0, values); }

  void ChooseReferences(MatrixView<const uint8_t> exponents, uint8_t* references) const override {
    for (size_t column = 0; column < exponents.columns; ++column) {
      uint8_t largest = 0;
      for (size_t row = 0; row < exponents.rows; ++row) largest = std::max(largest, exponents.Row(row)[column]);
      size_t depth = 0;
      for (size_t row = 0; row < exponents.rows; ++row) {
        depth += std::min<size_t>(largest - exponents.Row(row)[column], kDeepestExponent);
      }
      references[column] = static_cast<uint8_t>(largest - depth / exponents.rows);
    }
  }

  void Rank(MatrixView<const uint8_t> exponents, const uint8_t* references, uint8_t* ranks) const override {
    for (size_t row = 0; row < exponents.rows; ++row) {
      for (size_t column = 0; column < exponents.columns; ++column) {
        const auto drop = static_cast<uint8_t>(references[column] + exact::kHeadroom - exponents.Row(row)[column]);
        *ranks++ = Reorder(exact::kRankOfDrop, drop);
      }
    }
  }

  void Unrank(MatrixView<const uint8_t> ranks, const uint8_t* references, uint8_t* exponents) const override {
    for (size_t row = 0; row < ranks.rows; ++row) {
      for (size_t column = 0; column < ranks.columns; ++column) {
        const uint8_t drop = Reorder(exact::kDropOfRank, ranks.Row(row)[column]);
        *exponents++ = static_cast<uint8_t>(references[column] + exact::kHeadroom - drop);
      }
    }
  }

  size_t PeelTier(const uint8_t* ranks, PlanesOut tier, uint8_t* rest, Lookahead& /*lookahead*/) const override {
    return scalar::PeelTier(ranks, 0, tier, rest);
  }

  void RestoreTier(PlanesIn tier, const uint8_t* rest, uint8_t* ranks, Lookahead& /*lookahead*/) const override {
    scalar::RestoreTier(tier, 0, rest, ranks);
  }

  [[nodiscard]] size_t CountEscapes(PlanesIn tier) const override { return scalar::CountEscapes(tier, 0); }
};

}  // namespace

void PeelBits(uint8_t* values, size_t first, PlanesOut planes) {
  for (size_t index = first; index < planes.count; ++index) {
    PutLowBits(values[index], index, planes);
    values[index] = static_cast<uint8_t>(values[index] >> planes.planes);
  }
}

void RestoreBits(PlanesIn planes, size_t first, uint8_t* values) {
  for (size_t index = first; index < planes.count; ++index) {
    values[index] = static_cast<uint8_t>(values[index] << planes.planes | LowBits(planes, index));
  }
}

size_t PeelTier(const uint8_t* ranks, size_t first, PlanesOut tier, uint8_t* rest) {
  size_t escapes = 0;
  for (size_t index = first; index < tier.count; ++index) {
    PutLowBits(std::min(ranks[index], exact::kEscape), index, tier);
    if (ranks[index] >= exact::kEscape) rest[escapes++] = static_cast<uint8_t>(ranks[index] - exact::kEscape);
  }
  return escapes;
}

void RestoreTier(PlanesIn tier, size_t first, const uint8_t* rest, uint8_t* ranks) {
  for (size_t index = first; index < tier.count; ++index) {
    const uint8_t code = LowBits(tier, index);
    ranks[index] = code == exact::kEscape ? static_cast<uint8_t>(code + *rest++) : code;
  }
}

size_t CountEscapes(PlanesIn tier, size_t first) {
  size_t escapes = 0;
  for (size_t byte = first / 8; byte < tier.plane_bytes(); ++byte) {
    escapes += static_cast<size_t>(std::popcount(static_cast<uint8_t>(tier.Plane(0)[byte] & tier.Plane(1)[byte])));
  }
  return escapes;
}

const ByteOps& ReferenceByteOps() {
  static const ReferenceBytes kOps;
  return kOps;
}

}  // namespace kvtrie::scalar
