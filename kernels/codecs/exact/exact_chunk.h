// The keys or the values of one head, coded on their own: fractions and signs as they are, exponents in tiers.
#pragma once

#include <array>

#include "common/base/bytes.h"
#include "common/base/result.h"
#include "kernels/backends/byte_ops.h"
#include "kernels/format/exact.h"

namespace kvtrie::exact {

// Elements lie as [row][column].
struct ChunkShape {
  DType dtype = DType::kBFloat16;
  size_t rows = 0;
  size_t columns = 0;

  [[nodiscard]] size_t count() const { return rows * columns; }
  [[nodiscard]] size_t raw_bytes() const { return count() * ElementBytes(dtype); }
  [[nodiscard]] size_t low_bytes() const { return raw_bytes() - count(); }
  [[nodiscard]] size_t references() const { return rows < kRowsForChannelReferences ? 1 : columns; }
};

// The chunk, which lasts until this thread's next call into this file, or nothing where the elements are no longer.
ByteSpan EncodeChunk(const ByteOps& ops, ChunkShape shape, std::span<const ElementRun> elements, Lookahead lookahead);

// A chunk whose fields are known to fill its bytes exactly, which must outlive it.
class CheckedChunk {
 public:
  static Result<CheckedChunk> Check(const ByteOps& ops, ChunkShape shape, ByteSpan bytes);

  // The elements, if the chunk holds them as they are. Otherwise empty.
  [[nodiscard]] ByteSpan stored() const { return stored_; }

  // For a chunk that is not stored. The runs may end before it does.
  void Decode(const ByteOps& ops, std::span<const ElementRun> elements) const;

 private:
  CheckedChunk() = default;

  ChunkShape shape_;
  ByteSpan stored_;
  ByteSpan lows_;
  PlanesIn spare_bits_;
  ByteSpan references_;
  std::array<PlanesIn, kTiers> tiers_;
  ByteSpan leftovers_;
};

}  // namespace kvtrie::exact
