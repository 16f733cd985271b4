// It gives the same bytes as the CPU's encoder.
#include "kernels/backends/byte_ops.h"
#include "kernels/cuda/device/exact_chunk.cuh"

namespace kvtrie::cuda {
namespace {

template <uint32_t Bytes>
__device__ Octet<Bytes> RotateLeft(const Octet<Bytes>& octet) {
  Octet<Bytes> rotated;
#pragma unroll
  for (uint32_t byte = 0; byte < Bytes; ++byte)
    rotated[byte] = (octet[byte] & 0x7F * kEachByte) << 1 | (octet[(byte + Bytes - 1) % Bytes] >> 7 & kEachByte);
  return rotated;
}

template <uint32_t Bytes>
__device__ uint64_t ExponentsOf(const Octet<Bytes>& rotated, const ChunkLayout& layout) {
  return rotated[Bytes - 1] >> layout.spare_planes & (0xFFU >> layout.spare_planes) * kEachByte;
}

// Sets the references of `Count` neighbouring columns. `load(row)` gives their exponents, as bytes. The lanes with the
// same remainder by `Apart` share the rows.
template <uint32_t Count, uint32_t Apart, typename Load>
__device__ void ChooseReferences(uint32_t rows, bool has_columns, uint8_t* references, const Load& load) {
  const auto fold = [&](std::array<int32_t, Count>& totals, const auto& term, const auto& join) {
#pragma unroll 4
    for (uint32_t row = Lane() / Apart; row < rows && has_columns; row += kWarpThreads / Apart) {
      const uint64_t exponents = load(row);
#pragma unroll
      for (uint32_t index = 0; index < Count; ++index)
        totals[index] = join(totals[index], term(index, static_cast<int32_t>(ByteOf(exponents, index))));
    }
#pragma unroll
    for (uint32_t apart = Apart; apart < kWarpThreads; apart *= 2) {
#pragma unroll
      for (int32_t& total : totals) total = join(total, __shfl_xor_sync(kAllLanes, total, static_cast<int>(apart)));
    }
  };
  std::array<int32_t, Count> largest{};
  std::array<int32_t, Count> sums{};
  fold(largest, [](uint32_t /*index*/, int32_t exponent) { return exponent; }, Max<int32_t>);
  fold(
      sums, [&](uint32_t index, int32_t exponent) { return Max(exponent, largest[index] - kDeepestExponent); },
      [](int32_t one, int32_t other) { return one + other; });
#pragma unroll
  for (uint32_t index = 0; index < Count; ++index) {
    if (has_columns && Lane() < Apart)
      references[index] = static_cast<uint8_t>((static_cast<uint32_t>(sums[index]) + rows - 1) / rows);
  }
}

// A warp takes 32 columns at a time.
template <uint32_t Bytes, bool Wide>
__device__ void ChooseAllReferences(const Frame& frame, const Slot& slot, const ChunkLayout& layout,
                                    uint8_t* references) {
  constexpr uint32_t kCount = Wide ? 8 : 1;
  constexpr uint32_t kApart = kWarpThreads / kCount;
  for (uint32_t first = WarpInBlock() * kWarpThreads; first < slot.dim; first += kBlockThreads) {
    const uint32_t column = first + Lane() % kApart * kCount;
    ChooseReferences<kCount, kApart>(frame.rows, column < slot.dim, references + column, [&](uint32_t row) {
      const uint8_t* const element = ElementAt(slot, PlaceOf(frame, slot, row), column);
      if constexpr (Wide) return ExponentsOf<Bytes>(RotateLeft<Bytes>(LoadAdjacent<Bytes>(element)), layout);
      return uint64_t{LoadElementBits(element, Bytes) << (33 - 8 * Bytes) >> (24 + layout.spare_planes)};
    });
  }
}

// One warp puts their median in the first one's place.
__device__ void ShareReference(uint8_t* references, uint32_t count) {
  uint32_t median = 0;
  for (uint32_t bit = 128; bit > 0; bit /= 2) {
    const auto is_below = [&](uint32_t column) { return references[column] < median + bit ? 1U : 0U; };
    if (SumOver<uint32_t>(count, is_below) <= count / 2) median += bit;
  }
  __syncwarp();
  if (Lane() == 0) references[0] = static_cast<uint8_t>(median);
}

// Each byte becomes 1 if it reaches `least`, which is at most 128, and otherwise 0.
__device__ uint64_t AtLeast(uint64_t bytes, uint32_t least) {
  return (((bytes & 0x7F * kEachByte) + (128 - least) * kEachByte) | bytes) >> 7 & kEachByte;
}

constexpr uint64_t FirstRanksAsBytes() {
  uint64_t bytes = 0;
  for (size_t drop = 0; drop < 8; ++drop) bytes |= uint64_t{exact::kRankOfDrop[drop]} << 8 * drop;
  return bytes;
}

// Zeros past the octet's elements.
template <bool Wide>
__device__ uint64_t RanksOf(uint64_t exponents, const OctetWalk<Wide>& walk, const ChunkLayout& layout,
                            uint8_t* table) {
  static_assert(exact::kRankOfDrop[8] == 7 && exact::kRankOfDrop[9] == 8 && exact::kRankOfDrop[10] == 10);
  constexpr uint64_t kFirstRanks = FirstRanksAsBytes();
  const uint64_t drops = SubtractBytes(walk.ByColumn(table, layout.shares_reference),
                                       SubtractBytes(exponents, exact::kHeadroom * kEachByte));
  const uint64_t selectors = (drops & 7 * kEachByte) | (drops & 7 * kEachByte) >> 4;
  const auto look_up = [](uint32_t four) {
    return __byte_perm(LowWord(kFirstRanks), HighWord(kFirstRanks), __byte_perm(four, 0, 0x20));
  };
  const uint64_t late = AtLeast(drops, 8);
  const uint64_t ranks = (JoinWords(look_up(LowWord(selectors)), look_up(HighWord(selectors))) & ~(late * 0xFF)) |
                         ((drops - late + AtLeast(drops, 10)) & late * 0xFF);
  return Wide ? ranks : ranks & ~uint64_t{0} >> (64 - 8 * walk.count());
}

// The lowest bit of byte i becomes bit i.
__device__ uint32_t GatherBits(uint64_t bytes) {
  return static_cast<uint32_t>((bytes & kEachByte) * 0x0102040810204080 >> 56);
}

// But for the first tier's.
template <uint32_t Bytes, bool Wide>
__device__ TierCounts MeasureQuarter(const Frame& frame, const Slot& slot, const ChunkLayout& layout,
                                     uint8_t* references) {
  TierCounts counts{};
  for (OctetWalk<Wide> walk(slot.dim, layout.count); walk.has_any(); walk.Advance()) {
    const uint64_t exponents = ExponentsOf<Bytes>(RotateLeft<Bytes>(LoadOctet<Bytes>(frame, slot, walk)), layout);
    const uint64_t ranks = RanksOf(exponents, walk, layout, references);
#pragma unroll
    for (uint32_t tier = 1; tier <= exact::kTiers; ++tier)
      counts[tier] += static_cast<uint32_t>(__popcll(AtLeast(ranks, tier * exact::kEscape)));
  }
  return counts;
}

// A warp's way through the tiers. It shares a byte at each end of a later tier with the quarters beside its own.
class TierWriter {
 public:
  __device__ TierWriter(uint8_t* bytes, const ChunkLayout& layout, const Chunk& chunk, const TierCounts& before,
                        TierRings& rings)
      : rings_(&rings), leftovers_(bytes + layout.Tier(chunk, exact::kTiers)) {
#pragma unroll
    for (uint32_t tier = 0; tier < exact::kTiers; ++tier) {
      planes_[tier] = bytes + layout.Tier(chunk, tier);
      plane_bytes_[tier] = PlaneBytes(chunk.counts[tier]);
      escapes_[tier] = before[tier + 1];
      written_[tier] = escapes_[tier] / 8 * 8;
    }
#pragma unroll
    for (auto& ring : rings) ring[Lane()] = ring[kWarpThreads + Lane()] = 0;
    __syncwarp();
  }

  // The lane's eight ranks of the step that begins with this code of the tier. Those that are not the quarter's are
  // zeros.
  template <uint32_t Tier = 0>
  __device__ void Put(uint64_t ranks, uint32_t begin, bool is_last) {
    const uint64_t escaping = AtLeast(ranks, exact::kEscape);
    const uint32_t low = GatherBits(ranks | escaping);
    const uint32_t high = GatherBits(ranks >> 1 | escaping);
    const uint32_t byte = begin / 8 + Lane();
    if constexpr (Tier > 0) {
      SetBits(planes_[Tier], 8 * byte, low);
      SetBits(planes_[Tier] + plane_bytes_[Tier], 8 * byte, high);
    } else if (byte < plane_bytes_[0]) {
      planes_[0][byte] = static_cast<uint8_t>(low);
      planes_[0][plane_bytes_[0] + byte] = static_cast<uint8_t>(high);
    }
    const uint64_t rests = ranks - escaping * exact::kEscape;
    uint32_t next = Deal(CountBits(low & high), escapes_[Tier]);
#pragma unroll
    for (uint32_t index = 0; index < 8; ++index) {
      if ((low & high & 1U << index) != 0) RestAt<Tier>(next++) = static_cast<uint8_t>(rests >> 8 * index);
    }
    if constexpr (Tier + 1 < exact::kTiers) Drain<Tier>(is_last);
  }

 private:
  using ByTier = std::array<uint32_t, exact::kTiers>;

  template <uint32_t Tier>
  __device__ uint8_t& RestAt(uint32_t escape) {
    if constexpr (Tier + 1 == exact::kTiers) {
      return leftovers_[escape];
    } else {
      return reinterpret_cast<uint8_t*>((*rings_)[Tier].data())[escape % kRingBytes];
    }
  }

  // Passes a whole step of the ring on to the next tier, and in the end all of it.
  template <uint32_t Tier>
  __device__ void Drain(bool wholly) {
    for (bool more = wholly || escapes_[Tier] >= written_[Tier] + kStepElements; more;) {
      uint64_t& place = (*rings_)[Tier][(written_[Tier] / 8 + Lane()) % (kRingBytes / 8)];
      __syncwarp();
      const uint64_t ranks = place;
      place = 0;
      __syncwarp();
      more = wholly && escapes_[Tier] > written_[Tier] + kStepElements;
      Put<Tier + 1>(ranks, written_[Tier], wholly && !more);
      written_[Tier] += kStepElements;
    }
  }

  TierRings* rings_;
  uint8_t* leftovers_;
  std::array<uint8_t*, exact::kTiers> planes_{};
  ByTier plane_bytes_{};
  ByTier escapes_{};  // So far,
  ByTier written_{};  // and how many of them have left the ring.
};

template <uint32_t Bytes, bool Wide>
__device__ void WriteQuarter(const Frame& frame, const Slot& slot, const ChunkLayout& layout, uint8_t* bytes,
                             uint8_t* references, TierWriter& tiers) {
  for (OctetWalk<Wide> walk(slot.dim, layout.count); walk.more(); walk.Advance()) {
    Octet<Bytes> rotated{};
    uint64_t ranks = 0;
    if (walk.has_any()) {
      rotated = RotateLeft<Bytes>(LoadOctet<Bytes>(frame, slot, walk));
      ranks = RanksOf(ExponentsOf<Bytes>(rotated, layout), walk, layout, references);
#pragma unroll 1
      for (uint32_t plane = 0; plane < layout.spare_planes; ++plane) {
        bytes[layout.spare + plane * PlaneBytes(layout.count) + walk.first() / 8] =
            static_cast<uint8_t>(GatherBits(rotated[Bytes - 1] >> plane));
      }
    }
#pragma unroll
    for (uint32_t byte = 0; byte + 1 < Bytes; ++byte) {
      const uint32_t offset = byte * layout.count + walk.first();
      Wide ? UnalignedBytes(bytes).Store(offset, rotated[byte], walk.lanes())
           : StoreBytes(bytes + offset, rotated[byte], walk.count());
    }
    tiers.Put(ranks, walk.begin, walk.is_last());
  }
}

}  // namespace

__global__ void MeasureChunks(ExactArgs args) {
  __shared__ std::array<TierCounts, kBlockWarps> by_warp;
  const Batch& batch = args.batch;
  const Frame frame = batch.frames[blockIdx.y];
  if (blockIdx.x >= frame.slot_count) return;
  const Slot slot = frame.slots[blockIdx.x];
  const ChunkLayout layout(batch, frame, slot);
  uint8_t* const references = args.references + size_t{blockIdx.y} * args.widest + slot.column;
  WithWalk(batch, slot, layout,
           [&](auto size, auto wide) { ChooseAllReferences<size.value, wide.value>(frame, slot, layout, references); });
  __syncthreads();
  if (layout.shares_reference && WarpInBlock() == 0) ShareReference(references, slot.dim);
  __syncthreads();
  TierCounts counts;
  WithWalk(batch, slot, layout, [&](auto size, auto wide) {
    counts = MeasureQuarter<size.value, wide.value>(frame, slot, layout, references);
  });
#pragma unroll
  for (uint32_t& count : counts) count = WarpSum(count);
  if (Lane() == 0) by_warp[WarpInBlock()] = counts;
  __syncthreads();
  if (threadIdx.x > 0) return;

  const size_t index = size_t{blockIdx.y} * args.most_slots + blockIdx.x;
  Chunk chunk = {.counts = {layout.count}};
#pragma unroll
  for (uint32_t warp = 0; warp < kBlockWarps; ++warp) {
    args.before[index * kBlockWarps + warp] = chunk.counts;
#pragma unroll
    for (uint32_t tier = 1; tier <= exact::kTiers; ++tier) chunk.counts[tier] += by_warp[warp][tier];
  }
  chunk.size = Min(layout.Tier(chunk, exact::kTiers) + chunk.counts[exact::kTiers], layout.raw_bytes);
  args.chunks[index] = chunk;
}

__global__ void WriteChunks(ExactArgs args) {
  __shared__ std::array<TierRings, kBlockWarps> rings;
  const Batch& batch = args.batch;
  const Frame frame = batch.frames[blockIdx.y];
  const uint32_t index = blockIdx.x;
  const size_t first_chunk = size_t{blockIdx.y} * args.most_slots;
  const Chunk* const chunks = args.chunks + first_chunk;
  const auto chunk_offset = [&](uint32_t slot) {
    return SizeField(frame.slot_count) + SumOver<uint32_t>(slot, [=](uint32_t other) { return chunks[other].size; });
  };
  const auto raw_offset = [&](uint32_t column) {
    return raw::kOpeningBytes + column * frame.rows * batch.element_bytes;
  };
  const uint32_t size = Min(chunk_offset(frame.slot_count), raw_offset(frame.width));
  const bool chunked = size < raw_offset(frame.width);
  if (ThreadInGrid() == 0) {
    StoreBytes(frame.payload, ExactOpening(batch) | (chunked ? exact::kChunkedFlag << 8 : 0), raw::kOpeningBytes);
    batch.reports[blockIdx.y].size = size;
  }
  if (index >= frame.slot_count) return;

  const Slot slot = frame.slots[index];
  const ChunkLayout layout(batch, frame, slot);
  const Chunk chunk = chunks[index];
  uint8_t* const bytes = frame.payload + (chunked ? chunk_offset(index) : raw_offset(slot.column));
  if (chunked && threadIdx.x == 0) StoreBytes(frame.payload + SizeField(index), chunk.size, 4);
  if (!chunked || chunk.size == layout.raw_bytes) {
    for (uint32_t row = WarpInBlock(); row < frame.rows; row += kBlockWarps)
      PackRow(frame, slot, row, bytes, batch.element_bytes);
    return;
  }
  uint8_t* const references = args.references + size_t{blockIdx.y} * args.widest + slot.column;
  for (uint32_t column = threadIdx.x; column < layout.tiers - layout.references; column += kBlockThreads)
    bytes[layout.references + column] = references[column];
  TierWriter tiers(bytes, layout, chunk, args.before[(first_chunk + index) * kBlockWarps + WarpInBlock()],
                   rings[WarpInBlock()]);
  WithWalk(batch, slot, layout, [&](auto element, auto wide) {
    WriteQuarter<element.value, wide.value>(frame, slot, layout, bytes, references, tiers);
  });
}

}  // namespace kvtrie::cuda
