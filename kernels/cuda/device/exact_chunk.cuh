// A chunk's layout, and its elements eight at a time: a warp takes 256 in a step.
#pragma once

#include "kernels/cuda/device/bytes.cuh"
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/exact.h"
#include "kernels/format/raw.h"

namespace kvtrie::cuda {

inline constexpr uint64_t kEachByte = 0x0101010101010101;
inline constexpr uint32_t kStepElements = 8 * kWarpThreads;

constexpr uint64_t AsNibbles(const std::array<uint8_t, 16>& table) {
  uint64_t nibbles = 0;
  for (size_t index = 0; index < table.size(); ++index) nibbles |= uint64_t{table[index]} << 4 * index;
  return nibbles;
}

inline constexpr uint64_t kDropNibbles = AsNibbles(exact::kDropOfRank);
inline constexpr uint64_t kRankNibbles = AsNibbles(exact::kRankOfDrop);

__device__ inline uint32_t Reorder(uint64_t nibbles, uint32_t value) {
  return value < 16 ? static_cast<uint32_t>(nibbles >> 4 * value) & 15 : value;
}

__device__ inline uint32_t ByteOf(uint64_t bytes, uint32_t index) {
  return static_cast<uint32_t>(bytes >> 8 * index) & 0xFF;
}

// Where the fields of a coded chunk begin.
struct ChunkLayout {
  __device__ ChunkLayout(const Batch& batch, const Frame& frame, const Slot& slot)
      : count(frame.rows * slot.dim),
        raw_bytes(count * batch.element_bytes),
        spare_planes(static_cast<uint32_t>(exact::SpareBits(batch.dtype))),
        shares_reference(frame.rows < exact::kRowsForChannelReferences),
        spare(raw_bytes - count),
        references(spare + spare_planes * PlaneBytes(count)),
        tiers(references + (shares_reference ? 1 : slot.dim)) {}

  // The leftovers count as the tier after the last.
  [[nodiscard]] __device__ uint32_t Tier(const Chunk& chunk, uint32_t tier) const {
    uint32_t offset = tiers;
#pragma unroll
    for (uint32_t before = 0; before < exact::kTiers; ++before) {
      if (before < tier) offset += 2 * PlaneBytes(chunk.counts[before]);
    }
    return offset;
  }

  uint32_t count;
  uint32_t raw_bytes;
  uint32_t spare_planes;
  bool shares_reference;
  uint32_t spare;
  uint32_t references;
  uint32_t tiers;
};

// One lane's way through the first `end` elements of a slot.
struct OctetWalk {
  __device__ OctetWalk(uint32_t slot_dim, uint32_t elements)
      : dim(slot_dim), end(elements), first(8 * Lane()), row(first / dim), column(first % dim) {}

  // The same in all lanes.
  [[nodiscard]] __device__ bool more() const { return first - 8 * Lane() < end; }

  [[nodiscard]] __device__ uint32_t count() const { return first < end ? Min(end - first, 8U) : 0; }

  __device__ void Advance() {
    first += kStepElements;
    row += kStepElements / dim;
    column += kStepElements % dim;
    if (column >= dim) {
      column -= dim;
      ++row;
    }
  }

  // Calls visit(index in the octet, row, column).
  template <typename Visit>
  __device__ void ForEach(const Visit& visit) const {
    uint32_t its_row = row;
    uint32_t its_column = column;
    for (uint32_t index = 0; index < count(); ++index) {
      visit(index, its_row, its_column);
      if (++its_column == dim) {
        its_column = 0;
        ++its_row;
      }
    }
  }

  // The byte that a table has for each element's column.
  [[nodiscard]] __device__ uint64_t ByColumn(const uint8_t* table, bool shared) const {
    if (shared) return *table * kEachByte;
    if (column + count() <= dim) return LoadBytes(table + column, count());
    uint64_t bytes = 0;
    ForEach([&](uint32_t index, uint32_t /*row*/, uint32_t at) { bytes |= uint64_t{table[at]} << 8 * index; });
    return bytes;
  }

  uint32_t dim;
  uint32_t end;
  uint32_t first;
  uint32_t row;
  uint32_t column;
};

// Word b holds byte b of each of eight elements.
template <uint32_t Bytes>
using Octet = std::array<uint64_t, Bytes>;

template <uint32_t Bytes>
__device__ Octet<Bytes> LoadOctet(const Frame& frame, const Slot& slot, const OctetWalk& walk) {
  Octet<Bytes> octet{};
  if (slot.has_octets && walk.count() > 0) {
    const auto elements =
        *reinterpret_cast<const AdjacentElements<Bytes>*>(ElementAt(slot, PlaceOf(frame, slot, walk.row), walk.column));
#pragma unroll
    for (uint32_t at = 0; at < 8 * Bytes; ++at)
      octet[at % Bytes] |= uint64_t{ByteOf(elements.words[at / 4], at % 4)} << 8 * (at / Bytes);
    return octet;
  }
  walk.ForEach([&](uint32_t index, uint32_t row, uint32_t column) {
    const uint32_t bits = LoadElementBits(ElementAt(slot, PlaceOf(frame, slot, row), column), Bytes);
#pragma unroll
    for (uint32_t at = 0; at < Bytes; ++at) octet[at] |= uint64_t{ByteOf(bits, at)} << 8 * index;
  });
  return octet;
}

template <uint32_t Bytes>
__device__ void StoreOctet(const Octet<Bytes>& octet, const Frame& frame, const Slot& slot, const OctetWalk& walk) {
  if (slot.has_octets && walk.count() > 0) {
    AdjacentElements<Bytes> elements{};
#pragma unroll
    for (uint32_t at = 0; at < 8 * Bytes; ++at)
      elements.words[at / 4] |= ByteOf(octet[at % Bytes], at / Bytes) << 8 * (at % 4);
    const RowPlace place = PlaceOf(frame, slot, walk.row);
    if (place.page != kNoPage)
      *reinterpret_cast<AdjacentElements<Bytes>*>(ElementAt(slot, place, walk.column)) = elements;
    return;
  }
  walk.ForEach([&](uint32_t index, uint32_t row, uint32_t column) {
    uint32_t bits = 0;
#pragma unroll
    for (uint32_t byte = 0; byte < Bytes; ++byte) bits |= ByteOf(octet[byte], index) << 8 * byte;
    const RowPlace place = PlaceOf(frame, slot, row);
    if (place.page != kNoPage) StoreElementBits(ElementAt(slot, place, column), bits, Bytes);
  });
}

__device__ inline uint32_t ExactOpening(const Batch& batch) {
  return exact::kPayloadVersion | static_cast<uint32_t>(batch.dtype) << 8;
}

__device__ inline uint32_t SizeField(uint32_t slot) { return raw::kOpeningBytes + 4 * slot; }

}  // namespace kvtrie::cuda
