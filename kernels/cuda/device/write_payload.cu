// From symbols to the bytes of a predictive payload.
#include <cstring>

#include "kernels/cuda/device/predictive_encode.h"
#include "kernels/cuda/device/span.cuh"

namespace kvtrie::cuda {
namespace {

// The last steps of a row that are yet to be coded, last first. A step is 32 symbols, one for each lane.
struct Run {
  static constexpr uint32_t kSteps = 8;

  uint32_t steps = 0;
  int32_t table_offset = 0;
  std::array<int32_t, kSteps> symbols{};
  std::array<uint32_t, kSteps> spreads{};
};

// Loads a stream's rows from its end. It uses nothing that it has just loaded, so that it never waits for memory.
class RunLoader {
 public:
  __device__ RunLoader(const EncodeArgs& args, uint32_t rows, uint32_t stream, uint32_t streams)
      : args_(&args),
        rows_(rows),
        stream_(stream),
        streams_(streams),
        rows_left_((args.span.group_count * rows + streams - 1 - stream) / streams) {
    LoadPlan();
  }

  // It has no steps past the stream's first row.
  __device__ Run Next() {
    while (steps_left_ == 0 && rows_left_ > 0) {
      memcpy(static_cast<void*>(&plan_), &coming_plan_, sizeof(plan_));
      spread_ = coming_spread_;
      steps_left_ = plan_.columns / kWarpThreads;
      --rows_left_;
      LoadPlan();
    }
    Run run = {Min(steps_left_, Run::kSteps), plan_.header.table_offset()};
    const uint32_t end = steps_left_ * kWarpThreads + Lane();
    const int16_t* const symbols = args_->symbols + plan_.symbols + end;
    const uint8_t* const spread = spread_ + end;
#pragma unroll
    for (uint32_t step = 0; step < Run::kSteps; ++step) {
      if (step >= run.steps) continue;
      run.symbols[step] = *(symbols - size_t{step + 1} * kWarpThreads);
      run.spreads[step] = *(spread - size_t{step + 1} * kWarpThreads);
    }
    steps_left_ -= run.steps;
    return run;
  }

 private:
  __device__ void LoadPlan() {
    if (rows_left_ == 0) return;
    const uint32_t index = stream_ + (rows_left_ - 1) * streams_;
    coming_plan_ = reinterpret_cast<const uint4*>(args_->plans)[PlanIndex(args_->span, index / rows_, index % rows_)];
    coming_spread_ = args_->span.groups[index / rows_].spread;
  }

  const EncodeArgs* args_;
  uint32_t rows_;
  uint32_t stream_;
  uint32_t streams_;
  uint32_t rows_left_;
  uint32_t steps_left_ = 0;
  RowPlan plan_;
  const uint8_t* spread_ = args_->span.groups->spread;
  uint4 coming_plan_{};  // Its fields stay packed, since parting them would wait for memory.
  const uint8_t* coming_spread_ = nullptr;
};

// A stream's words or its escapes, which fill their room from its end.
struct Stretch {
  // The other lanes write the room's spare first place, which is quicker than a branch.
  __device__ void Prepend(bool emits, uint32_t value) {
    const uint32_t votes = Vote(emits);
    first -= CountBits(votes);
    room[emits ? first + VotesBefore(votes) : 0] = static_cast<uint16_t>(value);
  }

  uint16_t* room = nullptr;
  uint32_t first = 0;
};

// A warp encodes a stream from its end.
struct StreamWriter {
  [[nodiscard]] __device__ LetterCode Look(uint32_t table, int32_t symbol) const {
    const auto letter = static_cast<uint32_t>(symbol + rans::kZeroLetter);
    return letter_codes[table * rans::kLetters + (letter < rans::kLetters ? letter : rans::kEscapeLetter)];
  }

  // Each step waits for the one before, so they have no branch between them.
  template <size_t Steps>
  __device__ void Put(const std::array<LetterCode, Steps>& codes, const std::array<int32_t, Steps>& symbols) {
    bool any_escape = false;
#pragma unroll
    for (size_t step = 0; step < Steps; ++step) {
      const LetterCode code = codes[step];
      const bool is_full = state >> rans::kEmitShift >= code.frequency();
      words.Prepend(is_full, state);
      state = is_full ? state >> rans::kWordBits : state;
      state += code.DivideByFrequency(state) * (rans::kSlots - code.frequency()) + code.first_slot();
      any_escape = any_escape || code.escapes();
    }
    if (Vote(any_escape) == 0) return;
#pragma unroll
    for (size_t step = 0; step < Steps; ++step)
      escapes.Prepend(codes[step].escapes(), static_cast<uint32_t>(symbols[step]));
  }

  const LetterCode* letter_codes = nullptr;
  Stretch words;
  Stretch escapes;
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
  const auto room = static_cast<uint32_t>(StreamRoom(count, streams, args.sum_stride));
  uint16_t* const words = args.words + blockIdx.y * args.word_stride + size_t{2} * stream * room;
  StreamWriter writer = {args.span.letter_codes, {words, room}, {words + room, room}};

  RunLoader loader(args, rows, stream, streams);
  for (Run next = loader.Next(); next.steps > 0;) {
    constexpr LetterCode kNothing;
    const Run run = next;
    std::array<LetterCode, Run::kSteps> codes;
#pragma unroll
    for (uint32_t step = 0; step < Run::kSteps; ++step) {
      const uint32_t table = SymbolTable(run.table_offset, static_cast<uint8_t>(run.spreads[step]));
      codes[step] = step < run.steps ? writer.Look(table, run.symbols[step]) : kNothing;
    }
    next = loader.Next();
    writer.Put(codes, run.symbols);
  }
  for (uint32_t steps = stream == 0 ? (count + kWarpThreads - 1) / kWarpThreads : 0; steps-- > 0;) {
    const uint32_t index = steps * kWarpThreads + Lane();
    const int32_t symbol =
        index < count ? args.plans[PlanIndex(args.span, index / rows, index % rows)].header.symbol() : 0;
    writer.Put<1>({writer.Look(predictive::kHeaderTable, symbol)}, {symbol});
  }

  WrittenStream& written = args.streams[blockIdx.y * predictive::kMaxStreams + stream];
  written.states[Lane()] = writer.state;
  if (Lane() > 0) return;
  written.words = writer.words.room + writer.words.first;
  written.escapes = writer.escapes.room + writer.escapes.first;
  written.word_count = room - writer.words.first;
  written.escape_count = room - writer.escapes.first;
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
