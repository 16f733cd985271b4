#include "kernels/codecs/exact/exact_chunk.h"

#include <algorithm>
#include <memory>
#include <utility>

namespace kvtrie::exact {
namespace {

// This thread's padded arrays, kept between chunks.
struct Scratch {
  explicit Scratch(ChunkShape shape) {
    thread_local MatrixBuffer<uint8_t> buffer;
    const auto padded = [](size_t bytes) { return (bytes / kPaddingBytes + 2) * kPaddingBytes; };
    const size_t array = padded(shape.count());
    // At worst every rank passes through all tiers and is left over, and each plane ends in a padded byte.
    const size_t longest_chunk = padded(shape.raw_bytes() + 2 * shape.count() + shape.columns + kTiers * kTierBits + 8);
    size_t space = 2 * array + padded(shape.columns) + longest_chunk + kPaddingBytes;
    void* start = buffer.Shape(1, space).data;
    current = static_cast<uint8_t*>(std::align(kPaddingBytes, 1, start, space));
    next = current + array;
    references = next + array;
    result = references + padded(shape.columns);
  }

  void Advance() { std::swap(current, next); }

  uint8_t* current = nullptr;  // A byte for each element, as the last step left it.
  uint8_t* next = nullptr;
  uint8_t* references = nullptr;
  uint8_t* result = nullptr;
};

MatrixView<const uint8_t> AsMatrix(const uint8_t* bytes, ChunkShape shape) {
  return {bytes, shape.rows, shape.columns, shape.columns};
}

void ShareMedian(std::span<uint8_t> references) {
  const auto middle = references.begin() + std::ssize(references) / 2;
  std::ranges::nth_element(references, middle);
  std::ranges::fill(references, uint8_t{*middle});
}

}  // namespace

ByteSpan EncodeChunk(const ByteOps& ops, ChunkShape shape, std::span<const ElementRun> elements, Lookahead lookahead) {
  Scratch scratch(shape);
  uint8_t* out = scratch.result;
  ops.SplitElements(elements, {shape.count(), ElementBytes(shape.dtype)}, out, scratch.current);
  out += shape.low_bytes();
  const PlanesOut spare_bits = {out, shape.count(), SpareBits(shape.dtype)};
  if (spare_bits.planes > 0) ops.PeelBits(scratch.current, spare_bits);
  out += spare_bits.bytes();

  ops.ChooseReferences(AsMatrix(scratch.current, shape), scratch.references);
  if (shape.references() == 1) ShareMedian({scratch.references, shape.columns});
  out = std::copy_n(scratch.references, shape.references(), out);
  ops.Rank(AsMatrix(scratch.current, shape), scratch.references, scratch.next);
  scratch.Advance();

  size_t count = shape.count();
  for (size_t index = 0; index < kTiers; ++index) {
    const PlanesOut tier = {out, count, kTierBits};
    count = ops.PeelTier(scratch.current, tier, scratch.next, lookahead);
    scratch.Advance();
    out += tier.bytes();
  }
  const ByteSpan coded(scratch.result, std::copy_n(scratch.current, count, out));
  return coded.size() < shape.raw_bytes() ? coded : ByteSpan();
}

Result<CheckedChunk> CheckedChunk::Check(const ByteOps& ops, ChunkShape shape, ByteSpan bytes) {
  CheckedChunk chunk;
  chunk.shape_ = shape;
  if (bytes.size() > shape.raw_bytes()) return Damaged("a chunk of the exact payload is longer than its elements");
  if (bytes.size() == shape.raw_bytes()) {
    chunk.stored_ = bytes;
    return chunk;
  }

  FieldReader reader(bytes);
  const auto take = [&](PlanesIn& planes, size_t count, size_t bits) {
    planes = {.count = count, .planes = bits};
    planes.data = reader.Take(planes.bytes()).data();
    return !reader.overran() && planes.PaddedWithZeros();
  };
  size_t count = shape.count();
  chunk.lows_ = reader.Take(shape.low_bytes());
  bool sound = take(chunk.spare_bits_, count, SpareBits(shape.dtype));
  chunk.references_ = reader.Take(shape.references());
  for (PlanesIn& tier : chunk.tiers_) {
    sound = sound && take(tier, count, kTierBits);
    if (sound) count = ops.CountEscapes(tier);
  }
  chunk.leftovers_ = reader.rest();
  if (!sound || chunk.leftovers_.size() != count)
    return Damaged("a chunk of the exact payload does not end with its fields");
  return chunk;
}

void CheckedChunk::Decode(const ByteOps& ops, std::span<const ElementRun> elements) const {
  Scratch scratch(shape_);
  Lookahead lookahead(lows_, elements, ElementBytes(shape_.dtype));
  std::ranges::copy(leftovers_, scratch.current);
  for (size_t index = kTiers; index-- > 0;) {
    ops.RestoreTier(tiers_.at(index), scratch.current, scratch.next, lookahead);
    scratch.Advance();
  }
  std::fill_n(scratch.references, shape_.columns, references_.front());
  std::ranges::copy(references_, scratch.references);
  ops.Unrank(AsMatrix(scratch.current, shape_), scratch.references, scratch.next);
  scratch.Advance();
  if (spare_bits_.planes > 0) ops.RestoreBits(spare_bits_, scratch.current);
  ops.JoinElements(lows_.data(), scratch.current, {shape_.count(), ElementBytes(shape_.dtype)}, elements);
}

}  // namespace kvtrie::exact
