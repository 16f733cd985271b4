// The operations on arrays of bytes that the codec exact is made of. Turbo packs its codes with them too.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/backends/kv_rows.h"
#include "kernels/backends/lookahead.h"
#include "kernels/format/bit_planes.h"
#include "kernels/format/matrix.h"

namespace kvtrie {

// An array that is called padded below has this many more bytes, which an operation may read, or spoil if it writes.
inline constexpr size_t kPaddingBytes = 64;

// When a reference is chosen, no exponent counts as further than this below its column's largest, or one zero would
// drag the reference down.
inline constexpr uint8_t kDeepestExponent = 12;

struct ElementCount {
  size_t count = 0;
  size_t element_bytes = 0;  // 1, 2 or 4.
};

// Every back end gives the same bytes. No two arrays of one call overlap.
class ByteOps {
 public:
  ByteOps() = default;
  ByteOps(const ByteOps&) = delete;
  ByteOps& operator=(const ByteOps&) = delete;
  virtual ~ByteOps() = default;

  // Rotates each element left by a bit. Its top byte goes to `tops`, and each other byte b to lows[b * count + index].
  // The runs hold the elements in order, or for joining only the first of them.
  virtual void SplitElements(std::span<const ElementRun> runs, ElementCount size, uint8_t* lows,
                             uint8_t* tops) const = 0;
  virtual void JoinElements(const uint8_t* lows, const uint8_t* tops, ElementCount size,
                            std::span<const ElementRun> runs) const = 0;

  // Shifts the low bits of each value out into the planes, and back in.
  virtual void PeelBits(uint8_t* values, PlanesOut planes) const = 0;
  virtual void RestoreBits(PlanesIn planes, uint8_t* values) const = 0;

  // Each column's mean, rounded up: the middle of the three commonest exponents of a Gaussian. `exponents` is padded.
  virtual void ChooseReferences(MatrixView<const uint8_t> exponents, uint8_t* references) const = 0;

  // Between exponents and their ranks, with a reference for each column. All are padded, and rows have no gaps.
  virtual void Rank(MatrixView<const uint8_t> exponents, const uint8_t* references, uint8_t* ranks) const = 0;
  virtual void Unrank(MatrixView<const uint8_t> ranks, const uint8_t* references, uint8_t* exponents) const = 0;

  // Writes min(rank, kEscape) to the tier, lists rank - kEscape in `rest` for those that escape, and returns how many
  // did. `rest` is padded.
  virtual size_t PeelTier(const uint8_t* ranks, PlanesOut tier, uint8_t* rest, Lookahead& lookahead) const = 0;
  virtual void RestoreTier(PlanesIn tier, const uint8_t* rest, uint8_t* ranks, Lookahead& lookahead) const = 0;

  // The planes must be padded with zeros.
  [[nodiscard]] virtual size_t CountEscapes(PlanesIn tier) const = 0;
};

}  // namespace kvtrie
