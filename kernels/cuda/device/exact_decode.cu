#include "kernels/cuda/device/exact_chunk.cuh"

namespace kvtrie::cuda {
namespace {

// Among the first `bytes` of a tier's two planes.
__device__ uint32_t CountTierEscapes(const uint8_t* tier, uint32_t plane_bytes, uint32_t bytes) {
  return SumOver<uint32_t>((bytes + 7) / 8, [&](uint32_t word) {
    const uint32_t at = 8 * word;
    const uint32_t taken = Min(bytes - at, 8U);
    return static_cast<uint32_t>(__popcll(LoadBytes(tier + at, taken) & LoadBytes(tier + plane_bytes + at, taken)));
  });
}

// Whether the fields fill the chunk exactly. It sets their counts.
__device__ bool CountFields(const uint8_t* bytes, const ChunkLayout& layout, Chunk& chunk) {
  if (chunk.size >= layout.raw_bytes) return chunk.size == layout.raw_bytes;
  if (layout.tiers > chunk.size || !PaddedWithZeros(bytes + layout.spare, layout.spare_planes, layout.count))
    return false;
  chunk.counts[0] = layout.count;
#pragma unroll
  for (uint32_t tier = 0; tier < exact::kTiers; ++tier) {
    const uint32_t begin = layout.Tier(chunk, tier);
    if (layout.Tier(chunk, tier + 1) > chunk.size || !PaddedWithZeros(bytes + begin, 2, chunk.counts[tier]))
      return false;
    const uint32_t plane_bytes = PlaneBytes(chunk.counts[tier]);
    chunk.counts[tier + 1] = CountTierEscapes(bytes + begin, plane_bytes, plane_bytes);
  }
  return layout.Tier(chunk, exact::kTiers) + chunk.counts[exact::kTiers] == chunk.size;
}

__device__ bool FindChunk(const Batch& batch, const Frame& frame, uint32_t index, Chunk& chunk) {
  const Slot slot = frame.slots[index];
  const ChunkLayout layout(batch, frame, slot);
  if ((frame.payload[1] & exact::kChunkedFlag) == 0) {
    const uint32_t column_bytes = frame.rows * batch.element_bytes;
    chunk = {raw::kOpeningBytes + slot.column * column_bytes, layout.raw_bytes};
    return frame.size == raw::kOpeningBytes + uint64_t{frame.width} * column_bytes;
  }
  if (frame.size < SizeField(frame.slot_count)) return false;
  const auto size_of = [&](uint32_t other) { return LoadField(frame.payload + SizeField(other), 4); };
  const uint64_t offset = SizeField(frame.slot_count) + SumOver<uint64_t>(index, size_of);
  chunk = {static_cast<uint32_t>(offset), size_of(index)};
  const uint64_t end = offset + chunk.size;
  if (index + 1 == frame.slot_count ? end != frame.size : end > frame.size) return false;
  return CountFields(frame.payload + offset, layout, chunk);
}

// Bit i becomes the lowest of byte i.
__device__ uint64_t SpreadBits(uint32_t bits) {
  const auto spread = [](uint32_t nibble) { return nibble * 0x00204081 & 0x01010101; };
  return spread(bits & 15) | uint64_t{spread(bits >> 4)} << 32;
}

// Bit i becomes the lowest of nibble i.
__device__ uint32_t SpreadToNibbles(uint32_t bits) {
  bits = (bits | bits << 12) & 0x000F000F;
  bits = (bits | bits << 6) & 0x03030303;
  return (bits | bits << 3) & 0x11111111;
}

constexpr uint64_t DropsAsNibbles() {
  uint64_t nibbles = 0;
  for (size_t rank = 0; rank < exact::kDropOfRank.size(); ++rank)
    nibbles |= uint64_t{exact::kDropOfRank[rank]} << 4 * rank;
  return nibbles;
}

// What lies between an exponent and its reference, modulo 256.
__device__ uint32_t GapOfRank(uint32_t rank) {
  constexpr uint64_t kDrops = DropsAsNibbles();
  return ((rank < 16 ? LowWord(kDrops >> 4 * rank) & 15 : rank) - exact::kHeadroom) & 0xFF;
}

// One lane's codes in a tier.
struct TierCodes {
  uint32_t low = 0;
  uint32_t high = 0;

  // A gap for each code. Those of the escapes are the bytes of `rest`, in order.
  [[nodiscard]] __device__ uint64_t Expand(uint32_t tier, uint64_t rest) const {
    const uint32_t rank = tier * exact::kEscape;
    const uint32_t own_gaps = GapOfRank(rank) | GapOfRank(rank + 1) << 8 | GapOfRank(rank + 2) << 16;
    const uint32_t lows = SpreadToNibbles(low);
    const uint32_t highs = SpreadToNibbles(high);
    const uint32_t escapes = lows & highs;
    const uint32_t escapes_before = escapes * 0x11111110;
    // A code chooses its own gap, and an escape the byte of `picked` that lies in its place.
    const uint32_t choices = lows + 2 * highs + ((escapes * 15) & 0x43214321);
    const auto half = [&](uint32_t shift) {
      const uint32_t picked = __byte_perm(LowWord(rest), HighWord(rest), escapes_before >> shift);
      return __byte_perm(own_gaps, picked, choices >> shift);
    };
    return JoinWords(half(0), half(16));
  }
};

__device__ uint64_t GapsOfLeftovers(const uint8_t* leftovers, uint32_t count) {
  uint64_t gaps = 0;
#pragma unroll 1
  for (uint32_t index = count; index-- > 0;)
    gaps = gaps << 8 | GapOfRank((leftovers[index] + uint32_t{exact::kTiers} * exact::kEscape) & 0xFF);
  return gaps;
}

// A warp's way through the tiers of a chunk that was checked.
class TierReader {
 public:
  // From element `begin` on, which is a multiple of eight.
  __device__ TierReader(const uint8_t* bytes, const ChunkLayout& layout, const Chunk& chunk, uint32_t begin,
                        TierRings& rings)
      : rings_(&rings), leftovers_(bytes + layout.Tier(chunk, exact::kTiers)) {
#pragma unroll
    for (uint32_t tier = 0; tier < exact::kTiers; ++tier) {
      planes_[tier] = bytes + layout.Tier(chunk, tier);
      plane_bytes_[tier] = PlaneBytes(chunk.counts[tier]);
      escapes_[tier] = CountTierEscapes(planes_[tier], plane_bytes_[tier], begin / 8);
      begin = expanded_[tier] = escapes_[tier] / 8 * 8;
    }
  }

  // The lane's eight gaps of the step that begins with this code of the tier.
  template <uint32_t Tier = 0>
  __device__ uint64_t Next(uint32_t begin) {
    const uint32_t byte = begin / 8 + Lane();
    TierCodes codes;
    if (byte < plane_bytes_[Tier]) codes = {planes_[Tier][byte], planes_[Tier][plane_bytes_[Tier] + byte]};
    const uint32_t count = CountBits(codes.low & codes.high);
    const uint32_t first = Deal(count, escapes_[Tier]);
    if constexpr (Tier + 1 == exact::kTiers) {
      return codes.Expand(Tier, GapsOfLeftovers(leftovers_ + first, count));
    } else {
      auto& ring = (*rings_)[Tier];
      for (; expanded_[Tier] < escapes_[Tier]; expanded_[Tier] += kStepElements) {
        const uint64_t gaps = Next<Tier + 1>(expanded_[Tier]);
        __syncwarp();
        ring[(expanded_[Tier] / 8 + Lane()) % ring.size()] = gaps;
        __syncwarp();
      }
      const uint32_t shift = first % 8 * 8;
      const uint64_t rest = ring[first / 8 % ring.size()] >> shift | ring[(first / 8 + 1) % ring.size()]
                                                                         << 1 << (63 - shift);
      return codes.Expand(Tier, rest);
    }
  }

 private:
  using ByTier = std::array<uint32_t, exact::kTiers>;

  TierRings* rings_;
  const uint8_t* leftovers_;
  std::array<const uint8_t*, exact::kTiers> planes_{};
  ByTier plane_bytes_{};
  ByTier escapes_{};   // So far,
  ByTier expanded_{};  // and up to which of them the gaps are in the ring.
};

template <uint32_t Bytes, bool Wide>
__device__ void DecodeQuarter(const Frame& frame, const Slot& slot, const ChunkLayout& layout, uint8_t* bytes,
                              TierReader& tiers) {
  for (OctetWalk<Wide> walk(slot.dim, frame.wanted_rows * slot.dim); walk.more(); walk.Advance()) {
    // The loads come first, so that their wait overlaps the tiers'.
    Octet<Bytes> rotated{};
#pragma unroll
    for (uint32_t byte = 0; byte + 1 < Bytes; ++byte) {
      const uint32_t offset = byte * layout.count + walk.first();
      if (walk.has_any())
        rotated[byte] = Wide ? UnalignedBytes(bytes).Load(offset) : LoadBytes(bytes + offset, walk.count());
    }
    const uint64_t references = walk.ByColumn(bytes + layout.references, layout.shares_reference);
    rotated[Bytes - 1] = SubtractBytes(references, tiers.Next(walk.begin));
    if (!walk.has_any()) continue;

    if (layout.spare_planes > 0)
      rotated[Bytes - 1] = (rotated[Bytes - 1] & (0xFFU >> layout.spare_planes) * kEachByte) << layout.spare_planes;
#pragma unroll 1
    for (uint32_t plane = 0; plane < layout.spare_planes; ++plane)
      rotated[Bytes - 1] |= SpreadBits(bytes[layout.spare + plane * PlaneBytes(layout.count) + walk.first() / 8])
                            << plane;
    Octet<Bytes> octet;
#pragma unroll
    for (uint32_t byte = 0; byte < Bytes; ++byte)
      octet[byte] = (rotated[byte] >> 1 & 0x7F * kEachByte) | (rotated[(byte + 1) % Bytes] & kEachByte) << 7;
    StoreOctet<Bytes>(octet, frame, slot, walk);
  }
}

}  // namespace

__global__ void CheckChunks(ExactArgs args) {
  const Frame frame = args.batch.frames[blockIdx.y];
  const uint32_t index = WarpInGrid();
  FrameStatus status =
      CheckOpening(frame, ExactOpening(args.batch), raw::kOpeningBytes, ~(uint32_t{exact::kChunkedFlag} << 8));
  if (status == FrameStatus::kOk && index < frame.slot_count) {
    Chunk chunk;
    if (!FindChunk(args.batch, frame, index, chunk)) status = FrameStatus::kDamaged;
    if (Lane() == 0) args.chunks[blockIdx.y * args.most_slots + index] = chunk;
  }
  if (status != FrameStatus::kOk && Lane() == 0) args.batch.reports[blockIdx.y].status = status;
}

__global__ void DecodeChunks(ExactArgs args) {
  __shared__ std::array<TierRings, kBlockWarps> rings;
  const Batch& batch = args.batch;
  const Frame frame = batch.frames[blockIdx.y];
  if (blockIdx.x >= frame.slot_count || batch.reports[blockIdx.y].status != FrameStatus::kOk) return;
  const Slot slot = frame.slots[blockIdx.x];
  if (slot.data == nullptr) return;
  const Chunk chunk = args.chunks[blockIdx.y * args.most_slots + blockIdx.x];
  const ChunkLayout layout(batch, frame, slot);
  uint8_t* const bytes = frame.payload + chunk.offset;
  if (chunk.size == layout.raw_bytes) {
    for (uint32_t row = WarpInBlock(); row < frame.wanted_rows; row += kBlockWarps)
      UnpackRow(bytes, frame, slot, row, batch.element_bytes);
    return;
  }
  TierReader tiers(bytes, layout, chunk, QuarterBegin(frame.wanted_rows * slot.dim, WarpInBlock()),
                   rings[WarpInBlock()]);
  WithWalk(batch, slot, layout,
           [&](auto size, auto wide) { DecodeQuarter<size.value, wide.value>(frame, slot, layout, bytes, tiers); });
}

}  // namespace kvtrie::cuda
