// It gives the same bytes as the CPU's encoder.
#include "kernels/backends/byte_ops.h"
#include "kernels/cuda/device/exact_chunk.cuh"

namespace kvtrie::cuda {
namespace {

__device__ void ChooseReferences(const Batch& batch, const Frame& frame, const Slot& slot, const ChunkLayout& layout,
                                 uint8_t* references) {
  const uint32_t sign = 1U << (8 * batch.element_bytes - 1);
  const uint32_t fraction_bits = 8 * batch.element_bytes - 9 + layout.spare_planes;
  for (uint32_t column = Lane(); column < slot.dim; column += kWarpThreads) {
    const auto exponent = [&](uint32_t row) {
      return (LoadElementBits(ElementAt(slot, PlaceOf(frame, slot, row), column), batch.element_bytes) & ~sign) >>
             fraction_bits;
    };
    uint32_t largest = 0;
    uint32_t depth = 0;
#pragma unroll 8
    for (uint32_t row = 0; row < frame.rows; ++row) largest = Max(largest, exponent(row));
#pragma unroll 8
    for (uint32_t row = 0; row < frame.rows; ++row) depth += Min<uint32_t>(largest - exponent(row), kDeepestExponent);
    references[column] = static_cast<uint8_t>(largest - depth / frame.rows);
  }
  __syncwarp();
  if (!layout.shares_reference) return;

  uint32_t median = 0;
  for (uint32_t bit = 128; bit > 0; bit /= 2) {
    const auto is_below = [&](uint32_t column) { return references[column] < median + bit ? 1U : 0U; };
    if (SumOver<uint32_t>(slot.dim, is_below) <= slot.dim / 2) median += bit;
  }
  __syncwarp();
  if (Lane() == 0) references[0] = static_cast<uint8_t>(median);
  __syncwarp();
}

template <uint32_t Bytes>
__device__ Octet<Bytes> RotateLeft(const Octet<Bytes>& octet) {
  Octet<Bytes> rotated;
#pragma unroll
  for (uint32_t byte = 0; byte < Bytes; ++byte)
    rotated[byte] = (octet[byte] & 0x7F * kEachByte) << 1 | (octet[(byte + Bytes - 1) % Bytes] >> 7 & kEachByte);
  return rotated;
}

// Zeros past the octet's elements.
__device__ uint64_t RanksOf(uint64_t tops, const OctetWalk& walk, const ChunkLayout& layout, const uint8_t* table) {
  const uint64_t references = walk.ByColumn(table, layout.shares_reference);
  uint64_t ranks = 0;
#pragma unroll
  for (uint32_t index = 0; index < 8; ++index) {
    const uint32_t drop = ByteOf(references, index) + exact::kHeadroom - (ByteOf(tops, index) >> layout.spare_planes);
    if (index < walk.count()) ranks |= uint64_t{Reorder(kRankNibbles, drop & 0xFF)} << 8 * index;
  }
  return ranks;
}

// The lowest bit of byte i becomes bit i.
__device__ uint32_t GatherBits(uint64_t bytes) {
  return static_cast<uint32_t>((bytes & kEachByte) * 0x0102040810204080 >> 56);
}

// Takes one tier's codes out of some ranks, and leaves those that escape.
struct PeeledTier {
  __device__ PeeledTier(uint64_t& ranks, uint32_t& count) {
    uint64_t rest = 0;
    uint32_t escapes = 0;
    for (uint32_t index = 0; index < count; ++index) {
      const uint32_t rank = ByteOf(ranks, index);
      const auto code = Min<uint32_t>(rank, exact::kEscape);
      low |= (code & 1) << index;
      high |= (code >> 1) << index;
      if (code == exact::kEscape) rest |= uint64_t{rank - code} << 8 * escapes++;
    }
    ranks = rest;
    count = escapes;
  }

  uint32_t low = 0;
  uint32_t high = 0;
};

template <uint32_t Bytes>
__device__ Chunk MeasureChunk(const Frame& frame, const Slot& slot, const ChunkLayout& layout,
                              const uint8_t* references) {
  Chunk chunk;
  for (OctetWalk walk(slot.dim, layout.count); walk.more(); walk.Advance()) {
    const uint64_t ranks =
        RanksOf(RotateLeft<Bytes>(LoadOctet<Bytes>(frame, slot, walk))[Bytes - 1], walk, layout, references);
#pragma unroll
    for (uint32_t tier = 1; tier <= exact::kTiers; ++tier) {
      // A byte's top bit is then set where its rank reaches the tier.
      const uint64_t raised = ((ranks & 0x7F * kEachByte) + (128 - tier * exact::kEscape) * kEachByte) | ranks;
      chunk.counts[tier] += static_cast<uint32_t>(__popcll(raised & 0x80 * kEachByte));
    }
  }
  chunk.counts[0] = layout.count;
#pragma unroll
  for (uint32_t tier = 1; tier <= exact::kTiers; ++tier) chunk.counts[tier] = WarpSum(chunk.counts[tier]);
  chunk.size = Min(layout.Tier(chunk, exact::kTiers) + chunk.counts[exact::kTiers], layout.raw_bytes);
  return chunk;
}

template <uint32_t Bytes>
__device__ void WriteChunk(const Frame& frame, const Slot& slot, const ChunkLayout& layout, const Chunk& chunk,
                           const uint8_t* references) {
  uint8_t* const bytes = frame.payload + chunk.offset;
  for (uint32_t column = Lane(); column < layout.tiers - layout.references; column += kWarpThreads)
    bytes[layout.references + column] = references[column];
  std::array<uint32_t, exact::kTiers + 1> next{};
  for (OctetWalk walk(slot.dim, layout.count); walk.more(); walk.Advance()) {
    const Octet<Bytes> rotated = RotateLeft<Bytes>(LoadOctet<Bytes>(frame, slot, walk));
    uint32_t count = walk.count();
    uint32_t first = walk.first;
#pragma unroll
    for (uint32_t byte = 0; byte + 1 < Bytes; ++byte)
      StoreBytes(bytes + size_t{byte} * layout.count + first, rotated[byte], count);
    for (uint32_t plane = 0; plane < layout.spare_planes && count > 0; ++plane) {
      bytes[layout.spare + plane * PlaneBytes(layout.count) + first / 8] =
          static_cast<uint8_t>(GatherBits(rotated[Bytes - 1] >> plane));
    }
    uint64_t ranks = RanksOf(rotated[Bytes - 1], walk, layout, references);
#pragma unroll
    for (uint32_t tier = 0; tier < exact::kTiers; ++tier) {
      uint8_t* const planes = bytes + layout.Tier(chunk, tier);
      const PeeledTier codes(ranks, count);
      SetBits(planes, first, codes.low);
      SetBits(planes + PlaneBytes(chunk.counts[tier]), first, codes.high);
      if (Vote(count > 0) == 0) break;
      first = Deal(count, next[tier + 1]);
    }
    StoreBytes(bytes + layout.Tier(chunk, exact::kTiers) + first, ranks, count);
  }
}

}  // namespace

__global__ void MeasureChunks(ExactArgs args) {
  const Batch& batch = args.batch;
  const Frame frame = batch.frames[blockIdx.y];
  if (WarpInGrid() >= frame.slot_count) return;
  const Slot slot = frame.slots[WarpInGrid()];
  const ChunkLayout layout(batch, frame, slot);
  uint8_t* const references = args.references + size_t{blockIdx.y} * args.widest + slot.column;
  ChooseReferences(batch, frame, slot, layout, references);
  Chunk chunk;
  if (batch.element_bytes == 2) {
    chunk = MeasureChunk<2>(frame, slot, layout, references);
  } else if (batch.element_bytes == 1) {
    chunk = MeasureChunk<1>(frame, slot, layout, references);
  } else {
    chunk = MeasureChunk<4>(frame, slot, layout, references);
  }
  if (Lane() == 0) args.chunks[blockIdx.y * args.most_slots + WarpInGrid()] = chunk;
}

__global__ void WriteChunks(ExactArgs args) {
  const Batch& batch = args.batch;
  const Frame frame = batch.frames[blockIdx.y];
  const uint32_t index = WarpInGrid();
  const Chunk* const chunks = args.chunks + size_t{blockIdx.y} * args.most_slots;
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
  const uint8_t* const references = args.references + size_t{blockIdx.y} * args.widest + slot.column;
  Chunk chunk = chunks[index];
  chunk.offset = chunked ? chunk_offset(index) : raw_offset(slot.column);
  if (chunked && Lane() == 0) StoreBytes(frame.payload + SizeField(index), chunk.size, 4);
  if (!chunked || chunk.size == layout.raw_bytes) {
    for (uint32_t row = 0; row < frame.rows; ++row)
      PackRow(frame, slot, row, frame.payload + chunk.offset, batch.element_bytes);
  } else if (batch.element_bytes == 2) {
    WriteChunk<2>(frame, slot, layout, chunk, references);
  } else if (batch.element_bytes == 1) {
    WriteChunk<1>(frame, slot, layout, chunk, references);
  } else {
    WriteChunk<4>(frame, slot, layout, chunk, references);
  }
}

}  // namespace kvtrie::cuda
