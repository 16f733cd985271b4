// A chunk's layout, and its elements eight at a time: a warp takes 256 in a step.
#pragma once

#include <type_traits>

#include "kernels/cuda/device/bytes.cuh"
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/exact.h"
#include "kernels/format/raw.h"

namespace kvtrie::cuda {

inline constexpr uint64_t kEachByte = 0x0101010101010101;
inline constexpr uint32_t kStepElements = 8 * kWarpThreads;

// The codes of a tier after the first pass through shared memory, so that they too are taken a whole step at a time.
inline constexpr uint32_t kRingBytes = 2 * kStepElements;
using TierRings = std::array<std::array<uint64_t, kRingBytes / 8>, exact::kTiers - 1>;

// Byte by byte, modulo 256.
__device__ inline uint64_t SubtractBytes(uint64_t from, uint64_t taken) {
  constexpr uint64_t kTops = 0x80 * kEachByte;
  return ((from | kTops) - (taken & ~kTops)) ^ ((from ^ ~taken) & kTops);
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

// The first element of a warp's quarter, which is a whole number of steps.
__device__ inline uint32_t QuarterBegin(uint32_t elements, uint32_t warp) {
  constexpr uint32_t kUnit = kBlockWarps * kStepElements;
  return Min((elements + kUnit - 1) / kUnit * kStepElements * warp, elements);
}

// One lane's way through its warp's quarter of the first `elements` of a slot. It is `Wide` if the slot has octets and
// a reference for each column.
template <bool Wide>
struct OctetWalk {
  __device__ OctetWalk(uint32_t slot_dim, uint32_t elements)
      : dim(slot_dim), begin(QuarterBegin(elements, WarpInBlock())), end(QuarterBegin(elements, WarpInBlock() + 1)) {}

  // These three are the same in all lanes.
  [[nodiscard]] __device__ bool more() const { return begin < end; }
  [[nodiscard]] __device__ bool is_last() const { return begin + kStepElements >= end; }
  [[nodiscard]] __device__ uint32_t lanes() const { return Min(end - begin, kStepElements) / 8; }

  [[nodiscard]] __device__ uint32_t first() const { return begin + 8 * Lane(); }
  [[nodiscard]] __device__ bool has_any() const { return first() < end; }
  [[nodiscard]] __device__ uint32_t count() const { return has_any() ? Min(end - first(), 8U) : 0; }

  __device__ void Advance() {
    begin += kStepElements;
    row += rows_of_step;
    column += kStepElements - rows_of_step * dim;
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
  [[nodiscard]] __device__ uint64_t ByColumn(uint8_t* table, bool shared) const {
    if constexpr (Wide) return UnalignedBytes(table).Load(column);
    uint64_t bytes = 0;
    ForEach(
        [&](uint32_t index, uint32_t /*row*/, uint32_t at) { bytes |= uint64_t{table[shared ? 0 : at]} << 8 * index; });
    return bytes;
  }

  uint32_t dim;
  uint32_t begin;  // Of the warp's step.
  uint32_t end;
  uint32_t row = first() / dim;
  uint32_t column = first() % dim;
  uint32_t rows_of_step = kStepElements / dim;
};

// Calls `work` with the bytes of an element, and whether the walk is wide, as constants.
template <typename Work>
__device__ void WithWalk(const Batch& batch, const Slot& slot, const ChunkLayout& layout, const Work& work) {
  const auto with_bytes = [&](auto wide) {
    if (batch.element_bytes == 2) return work(std::integral_constant<uint32_t, 2>(), wide);
    if (batch.element_bytes == 1) return work(std::integral_constant<uint32_t, 1>(), wide);
    return work(std::integral_constant<uint32_t, 4>(), wide);
  };
  slot.has_octets && !layout.shares_reference ? with_bytes(std::true_type()) : with_bytes(std::false_type());
}

// Word b holds byte b of each of eight elements.
template <uint32_t Bytes>
using Octet = std::array<uint64_t, Bytes>;

// Shuffles the bytes of both halves of `words` together, as cards are, or undoes that. As often as an element's bytes
// can be halved, it leads from an octet to adjacent elements, or back.
template <bool Undo, size_t Count>
__device__ std::array<uint32_t, Count> Riffle(const std::array<uint32_t, Count>& words) {
  std::array<uint32_t, Count> out{};
#pragma unroll
  for (size_t at = 0; at < Count / 2; ++at) {
    if constexpr (Undo) {
      out[at] = __byte_perm(words[2 * at], words[2 * at + 1], 0x6420);
      out[at + Count / 2] = __byte_perm(words[2 * at], words[2 * at + 1], 0x7531);
    } else {
      out[2 * at] = __byte_perm(words[at], words[at + Count / 2], 0x5140);
      out[2 * at + 1] = __byte_perm(words[at], words[at + Count / 2], 0x7362);
    }
  }
  return out;
}

template <uint32_t Bytes>
__device__ Octet<Bytes> LoadAdjacent(const uint8_t* first) {
  AdjacentElements<Bytes> elements = *reinterpret_cast<const AdjacentElements<Bytes>*>(first);
#pragma unroll
  for (uint32_t bytes = Bytes; bytes > 1; bytes /= 2) elements.words = Riffle<true>(elements.words);
  Octet<Bytes> octet{};
#pragma unroll
  for (size_t byte = 0; byte < Bytes; ++byte)
    octet[byte] = JoinWords(elements.words[2 * byte], elements.words[2 * byte + 1]);
  return octet;
}

template <uint32_t Bytes>
__device__ void StoreAdjacent(const Octet<Bytes>& octet, uint8_t* first) {
  AdjacentElements<Bytes> elements{};
#pragma unroll
  for (size_t byte = 0; byte < Bytes; ++byte) {
    elements.words[2 * byte] = LowWord(octet[byte]);
    elements.words[2 * byte + 1] = HighWord(octet[byte]);
  }
#pragma unroll
  for (uint32_t bytes = Bytes; bytes > 1; bytes /= 2) elements.words = Riffle<false>(elements.words);
  *reinterpret_cast<AdjacentElements<Bytes>*>(first) = elements;
}

// These two are for a lane that has any elements.
template <uint32_t Bytes, bool Wide>
__device__ Octet<Bytes> LoadOctet(const Frame& frame, const Slot& slot, const OctetWalk<Wide>& walk) {
  if constexpr (Wide) return LoadAdjacent<Bytes>(RowAt(slot, PlaceOf(frame, slot, walk.row)) + walk.column * Bytes);
  Octet<Bytes> octet{};
  walk.ForEach([&](uint32_t index, uint32_t row, uint32_t column) {
    const uint32_t bits = LoadElementBits(ElementAt(slot, PlaceOf(frame, slot, row), column), Bytes);
#pragma unroll
    for (uint32_t at = 0; at < Bytes; ++at) octet[at] |= uint64_t{ByteOf(bits, at)} << 8 * index;
  });
  return octet;
}

template <uint32_t Bytes, bool Wide>
__device__ void StoreOctet(const Octet<Bytes>& octet, const Frame& frame, const Slot& slot,
                           const OctetWalk<Wide>& walk) {
  if constexpr (Wide) {
    const RowPlace place = PlaceOf(frame, slot, walk.row);
    if (place.page != kNoPage) StoreAdjacent<Bytes>(octet, RowAt(slot, place) + walk.column * Bytes);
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
