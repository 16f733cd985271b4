#include "kernels/cuda/device/exact_chunk.cuh"

namespace kvtrie::cuda {
namespace {

__device__ uint32_t CountTierEscapes(const uint8_t* tier, uint32_t count) {
  const uint32_t bytes = PlaneBytes(count);
  return SumOver<uint32_t>((bytes + 7) / 8, [&](uint32_t word) {
    const uint32_t at = 8 * word;
    const uint32_t taken = Min(bytes - at, 8U);
    return static_cast<uint32_t>(__popcll(LoadBytes(tier + at, taken) & LoadBytes(tier + bytes + at, taken)));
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
    chunk.counts[tier + 1] = CountTierEscapes(bytes + begin, chunk.counts[tier]);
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

// Byte by byte, modulo 256.
__device__ uint64_t SubtractBytes(uint64_t from, uint64_t taken) {
  constexpr uint64_t kTops = 0x80 * kEachByte;
  return ((from | kTops) - (taken & ~kTops)) ^ ((from ^ ~taken) & kTops);
}

// Bit i becomes the lowest of nibble i.
__device__ uint32_t SpreadToNibbles(uint32_t bits) {
  bits = (bits | bits << 12) & 0x000F000F;
  bits = (bits | bits << 6) & 0x03030303;
  return (bits | bits << 3) & 0x11111111;
}

// What lies between an exponent and its reference, modulo 256.
__device__ uint32_t GapOfRank(uint32_t rank) { return (Reorder(kDropNibbles, rank) - exact::kHeadroom) & 0xFF; }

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
      const uint32_t picked =
          __byte_perm(static_cast<uint32_t>(rest), static_cast<uint32_t>(rest >> 32), escapes_before >> shift);
      return __byte_perm(own_gaps, picked, choices >> shift);
    };
    return half(0) | uint64_t{half(16)} << 32;
  }
};

__device__ uint64_t GapsOfLeftovers(const uint8_t* leftovers, uint32_t count) {
  uint64_t gaps = 0;
#pragma unroll 1
  for (uint32_t index = count; index-- > 0;)
    gaps = gaps << 8 | GapOfRank((leftovers[index] + uint32_t{exact::kTiers} * exact::kEscape) & 0xFF);
  return gaps;
}

template <uint32_t Bytes>
__device__ void DecodeChunk(const Frame& frame, const Slot& slot, const ChunkLayout& layout, const Chunk& chunk) {
  const uint8_t* const bytes = frame.payload + chunk.offset;
  std::array<uint32_t, exact::kTiers + 1> next{};
  for (OctetWalk walk(slot.dim, frame.wanted_rows * slot.dim); walk.more(); walk.Advance()) {
    Octet<Bytes> rotated{};
#pragma unroll
    for (uint32_t byte = 0; byte + 1 < Bytes; ++byte)
      rotated[byte] = LoadBytes(bytes + size_t{byte} * layout.count + walk.first, walk.count());

    std::array<TierCodes, exact::kTiers> codes;
    uint32_t count = walk.count();
    uint32_t first = walk.first;
#pragma unroll
    for (uint32_t tier = 0; tier < exact::kTiers; ++tier) {
      const uint8_t* const planes = bytes + layout.Tier(chunk, tier);
      codes[tier] = {LoadBits(planes, first, count), LoadBits(planes + PlaneBytes(chunk.counts[tier]), first, count)};
      count = CountBits(codes[tier].low & codes[tier].high);
      if (tier + 1 == exact::kTiers && Vote(count > 0) == 0) break;
      first = Deal(count, next[tier + 1]);
    }
    uint64_t gaps = GapsOfLeftovers(bytes + layout.Tier(chunk, exact::kTiers) + first, count);
#pragma unroll
    for (uint32_t done = 1; done <= exact::kTiers; ++done)
      gaps = codes[exact::kTiers - done].Expand(exact::kTiers - done, gaps);

    const uint64_t exponents = SubtractBytes(walk.ByColumn(bytes + layout.references, layout.shares_reference), gaps);
    rotated[Bytes - 1] = (exponents & (0xFFU >> layout.spare_planes) * kEachByte) << layout.spare_planes;
    for (uint32_t plane = 0; plane < layout.spare_planes; ++plane) {
      const uint8_t* const spare = bytes + layout.spare + size_t{plane} * PlaneBytes(layout.count);
      rotated[Bytes - 1] |= SpreadBits(LoadBits(spare, walk.first, walk.count())) << plane;
    }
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
  const Batch& batch = args.batch;
  const Frame frame = batch.frames[blockIdx.y];
  if (WarpInGrid() >= frame.slot_count || batch.reports[blockIdx.y].status != FrameStatus::kOk) return;
  const Slot slot = frame.slots[WarpInGrid()];
  if (slot.data == nullptr) return;
  const Chunk chunk = args.chunks[blockIdx.y * args.most_slots + WarpInGrid()];
  const ChunkLayout layout(batch, frame, slot);
  if (chunk.size == layout.raw_bytes) {
    for (uint32_t row = 0; row < frame.wanted_rows; ++row)
      UnpackRow(frame.payload + chunk.offset, frame, slot, row, batch.element_bytes);
  } else if (batch.element_bytes == 2) {
    DecodeChunk<2>(frame, slot, layout, chunk);
  } else if (batch.element_bytes == 1) {
    DecodeChunk<1>(frame, slot, layout, chunk);
  } else {
    DecodeChunk<4>(frame, slot, layout, chunk);
  }
}

}  // namespace kvtrie::cuda
