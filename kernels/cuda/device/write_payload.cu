// From symbols to the bytes of a predictive payload.
#include "kernels/cuda/device/predictive_encode.h"
#include "kernels/cuda/device/span.cuh"

namespace kvtrie::cuda {
namespace {

// A warp encodes a stream from its end, 32 symbols at a time.
struct StreamWriter {
  struct Coded {
    uint32_t entry = 0;  // frequency | first slot << 16
    int16_t symbol = 0;
    bool escapes = false;
  };

  [[nodiscard]] __device__ Coded Look(uint32_t table, int16_t symbol) const {
    const int32_t* const letters = by_letter + size_t{table} * rans::kLetters;
    const int letter = symbol + rans::kZeroLetter;
    const int32_t entry = letter > rans::kEscapeLetter && letter < rans::kLetters ? letters[letter] : 0;
    const bool escaping = (entry & 0xFFFF) == 0;
    return {static_cast<uint32_t>(escaping ? letters[rans::kEscapeLetter] : entry), symbol, escaping};
  }

  __device__ void Put(Coded coded) {
    const uint32_t escaping = Vote(coded.escapes);
    escapes -= CountBits(escaping);
    if (coded.escapes) escapes[VotesBefore(escaping)] = static_cast<uint16_t>(coded.symbol);

    const uint32_t frequency = coded.entry & 0xFFFF;
    const bool is_full = state >> rans::kEmitShift >= frequency;
    const uint32_t full = Vote(is_full);
    words -= CountBits(full);
    if (is_full) {
      words[VotesBefore(full)] = static_cast<uint16_t>(state);
      state >>= rans::kWordBits;
    }
    state = state / frequency * rans::kSlots + state % frequency + (coded.entry >> 16);
  }

  // `look(index)` gives each of `count` symbols, a multiple of 32. Several are looked up before the first is put.
  template <typename Lookup>
  __device__ void PutRow(uint32_t count, const Lookup& look) {
    constexpr uint32_t kStepsAhead = 8;
    for (uint32_t steps = count / kWarpThreads; steps > 0; steps -= Min(steps, kStepsAhead)) {
      std::array<Coded, kStepsAhead> ahead;
#pragma unroll
      for (uint32_t step = 0; step < kStepsAhead; ++step)
        ahead[step] = look((steps - 1 - Min(step, steps - 1)) * kWarpThreads + Lane());
#pragma unroll
      for (uint32_t step = 0; step < kStepsAhead; ++step) {
        if (step < steps) Put(ahead[step]);
      }
    }
  }

  const int32_t* by_letter = nullptr;
  uint16_t* words = nullptr;
  uint16_t* escapes = nullptr;
  uint32_t state = rans::kLowestState;
};

__device__ uint64_t StreamBytes(const WrittenStream& stream) {
  return kStreamHeadBytes + 2 * (uint64_t{stream.word_count} + stream.escape_count);
}

__device__ void CopyByBlock(const void* from, uint8_t* to, size_t bytes) {
  const auto* __restrict__ const source = static_cast<const uint8_t*>(from);
  uint8_t* __restrict__ const target = to;
#pragma unroll 8
  for (size_t index = threadIdx.x; index < bytes; index += kBlockThreads) target[index] = source[index];
}

// One warp writes the fields that lie between the KV that is stored as it is.
__device__ void WriteFields(const EncodeArgs& args, const Frame& frame, const Findings& found) {
  const FrameTerms terms = args.terms[blockIdx.y];
  const uint32_t rows = CodedRows(frame);
  uint8_t* const exact_count = frame.payload + terms.exact_rows_at;
  if (Lane() == 0) {
    const uint32_t flags = (found.refined ? 1U : 0U) | (terms.stand_ins > 0 ? 1U << 8 : 0U);
    StoreBytes(frame.payload, predictive::kPayloadVersion | uint32_t{args.span.quality} << 8 | flags << 16, 4);
    StoreBytes(exact_count, found.exact_rows, 2);
  }
  uint32_t listed = 0;
  for (uint32_t first = 0; first < rows; first += kWarpThreads) {
    const uint32_t row = first + Lane();
    const uint32_t id = args.ids[RowIndex(row)];
    const uint32_t votes = Vote((id & kStandInBit) != 0);
    if (terms.stand_ins > 0) {
      uint8_t* const ids = exact_count - size_t{3} * terms.stand_ins;
      if (Lane() == 0) StoreBytes(ids - PlaneBytes(rows) + first / 8, votes, Min(PlaneBytes(rows - first), 4U));
      if ((id & kStandInBit) != 0) StoreBytes(ids + size_t{3} * (listed + VotesBefore(votes)), id, 3);
      listed += CountBits(votes);
    }
    for (uint32_t group = 0; group < args.span.group_count; ++group) {
      const uint32_t at = args.exact_at[PlanIndex(args.span, group, row)];
      if (at != 0) StoreBytes(frame.payload + at - kExactRowHeadBytes, group | row << 16, kExactRowHeadBytes);
    }
  }
}

// A frame that was accepted still has its boost.
__device__ bool IsAccepted(const EncodeArgs& args) { return args.boosts[blockIdx.y].factor != 0; }

}  // namespace

__global__ void EncodeStreams(EncodeArgs args) {
  const uint32_t stream = StreamInGrid();
  if (!IsAccepted(args) || stream >= args.findings[blockIdx.y].streams) return;
  const uint32_t streams = args.findings[blockIdx.y].streams;
  const uint32_t rows = CodedRows(args.batch.frames[blockIdx.y]);
  const uint32_t count = args.span.group_count * rows;
  const size_t room = StreamRoom(count, streams, args.sum_stride);
  uint16_t* const words_end = args.words + blockIdx.y * args.word_stride + (2 * stream + 1) * room;
  StreamWriter writer = {args.span.by_letter, words_end, words_end + room};
  const auto plan_of = [&](uint32_t index) { return args.plans[PlanIndex(args.span, index / rows, index % rows)]; };

  for (uint32_t left = (count + streams - 1 - stream) / streams; left-- > 0;) {
    const uint32_t index = stream + left * streams;
    const RowPlan plan = plan_of(index);
    const uint8_t* const spread = args.span.groups[index / rows].spread;
    writer.PutRow(plan.columns, [&](uint32_t column) {
      return writer.Look(SymbolTable(plan.header.table_offset(), spread[column]), args.symbols[plan.symbols + column]);
    });
  }
  if (stream == 0) {
    writer.PutRow((count + kWarpThreads - 1) / kWarpThreads * kWarpThreads, [&](uint32_t index) {
      return writer.Look(predictive::kHeaderTable, index < count ? plan_of(index).header.symbol() : int16_t{0});
    });
  }

  WrittenStream& written = args.streams[blockIdx.y * predictive::kMaxStreams + stream];
  written.states[Lane()] = writer.state;
  if (Lane() > 0) return;
  written.words = writer.words;
  written.escapes = writer.escapes;
  written.word_count = static_cast<uint32_t>(words_end - writer.words);
  written.escape_count = static_cast<uint32_t>(words_end + room - writer.escapes);
}

__global__ void WritePayloads(EncodeArgs args) {
  Report& report = args.batch.reports[blockIdx.y];
  if (!IsAccepted(args)) {
    if (ThreadInGrid() == 0) report.status = FrameStatus::kRefused;
    return;
  }
  const Frame frame = args.batch.frames[blockIdx.y];
  const Findings found = args.findings[blockIdx.y];
  if (blockIdx.x > found.streams) return;
  const WrittenStream* const streams = args.streams + size_t{blockIdx.y} * predictive::kMaxStreams;
  const auto offset_of = [&](uint32_t stream) {
    return found.streams_at + SumOver<uint64_t>(stream, [=](uint32_t other) { return StreamBytes(streams[other]); });
  };
  const uint64_t size = offset_of(found.streams);
  if (ThreadInGrid() == 0)
    report = {static_cast<uint32_t>(size), size > frame.size ? FrameStatus::kRefused : FrameStatus::kOk};
  if (size > frame.size) return;

  if (blockIdx.x == found.streams) {
    CopyByBlock(args.verbatim + size_t{blockIdx.y} * args.verbatim_stride, frame.payload, found.streams_at);
    __syncthreads();
    if (WarpInBlock() == 0) WriteFields(args, frame, found);
    return;
  }
  const WrittenStream& stream = streams[blockIdx.x];
  uint8_t* const out = frame.payload + offset_of(blockIdx.x);
  const size_t word_bytes = size_t{2} * stream.word_count;
  if (threadIdx.x == 0) StoreBytes(out, stream.word_count | uint64_t{stream.escape_count} << 32, 8);
  CopyByBlock(stream.states.data(), out + 8, sizeof(stream.states));
  CopyByBlock(stream.words, out + kStreamHeadBytes, word_bytes);
  CopyByBlock(stream.escapes, out + kStreamHeadBytes + word_bytes, size_t{2} * stream.escape_count);
}

}  // namespace kvtrie::cuda
