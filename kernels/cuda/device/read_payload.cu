// From the bytes of a predictive payload to its symbols. Nothing here trusts them.
#include "kernels/cuda/device/predictive_decode.h"
#include "kernels/cuda/device/span.cuh"
#include "kernels/cuda/device/stream_reader.cuh"

namespace kvtrie::cuda {
namespace {

// All lanes of a warp read the same fields. Each step returns whether the payload is sound so far.
class PayloadOpener {
 public:
  __device__ PayloadOpener(const DecodeArgs& args, const Frame& frame)
      : args_(args),
        frame_(frame),
        rows_(CodedRows(frame)),
        at_(kPredictiveOpeningBytes + uint64_t{SkippedRows(frame)} * frame.width * args.batch.element_bytes) {}

  __device__ bool ReadIds() {
    const uint64_t marks = at_;
    const bool has_stand_ins = frame_.payload[3] != 0;
    if (has_stand_ins) at_ += PlaneBytes(rows_);
    if (!Has(0)) return false;
    for (uint32_t first = 0; first < rows_; first += kWarpThreads) {
      const uint32_t row = first + Lane();
      const bool marked = has_stand_ins && row < rows_ && LoadBits(frame_.payload + marks, row, 1) != 0;
      const uint32_t votes = Vote(marked);
      if (!Has(3 * CountBits(votes))) return false;
      uint32_t& id = args_.ids[RowIndex(row)];
      if (marked) id = LoadField(frame_.payload + at_ + size_t{3} * VotesBefore(votes), 3);
      at_ += uint64_t{3} * CountBits(votes);
      if (Vote(row < WantedRows(frame_) && id >= args_.span.vocabulary) != 0) return false;
    }
    return true;
  }

  __device__ bool ReadExactRows() {
    if (!Has(2)) return false;
    for (uint32_t left = Take(2); left > 0; --left) {
      if (!Has(kExactRowHeadBytes)) return false;
      const uint32_t group = Take(2);
      const uint32_t row = Take(1);
      if (group >= args_.span.group_count || row >= rows_) return false;
      if (Lane() == 0) args_.exact_at[PlanIndex(args_.span, group, row)] = static_cast<uint32_t>(at_);
      at_ += uint64_t{args_.span.groups[group].width} * args_.batch.element_bytes;
    }
    return true;
  }

  // Returns how many there are, or zero.
  __device__ uint32_t FindStreams(OpenedFrame& opened) {
    uint32_t streams = 0;
    for (; at_ != frame_.size; ++streams) {
      if (streams == predictive::kMaxStreams || !Has(kStreamHeadBytes)) return 0;
      if (Lane() == 0) opened.stream_at[streams] = static_cast<uint32_t>(at_);
      const uint64_t counts = LoadBytes(frame_.payload + at_, 8);
      at_ += kStreamHeadBytes + 2 * ((counts & 0xFFFFFFFF) + (counts >> 32));
    }
    __syncwarp();
    return streams;
  }

  __device__ bool ReadHeaders(OpenedFrame& opened, StreamReader::Ring& ring) {
    using predictive::TokenHeader;
    StreamReader reader(*args_.span.slot_index, args_.span.entries, frame_.payload + opened.stream_at[0], ring);
    if (!reader.can_start()) return false;
    const uint32_t count = args_.span.group_count * rows_;
    for (uint32_t index = Lane(); index - Lane() < count; index += kWarpThreads) {
      const int symbol = reader.Next<1>({predictive::kHeaderTable})[0];
      const bool known = symbol >= TokenHeader::kSmallestSymbol && symbol <= TokenHeader::kLargestSymbol;
      if (Vote(index < count && !known) != 0) return false;
      if (index < count)
        args_.plans[PlanIndex(args_.span, index / rows_, index % rows_)].header = TokenHeader::Of(symbol);
    }
    reader.Pause(opened);
    return true;
  }

 private:
  [[nodiscard]] __device__ bool Has(uint32_t bytes) const { return at_ + bytes <= frame_.size; }

  __device__ uint32_t Take(uint32_t bytes) {
    at_ += bytes;
    return LoadField(frame_.payload + at_ - bytes, bytes);
  }

  const DecodeArgs& args_;
  const Frame& frame_;
  uint32_t rows_;
  uint64_t at_;
};

// One row's symbols from `column` on, in runs of `Steps` while there are so many. Returns the next column.
template <size_t Steps>
__device__ uint32_t ReadRuns(StreamReader& reader, uint32_t column, uint32_t columns, int32_t offset,
                             const uint8_t* spread, int16_t* symbols) {
  for (; column + Steps * kWarpThreads <= columns; column += Steps * kWarpThreads) {
    std::array<uint32_t, Steps> tables{};
#pragma unroll
    for (size_t step = 0; step < Steps; ++step)
      tables[step] = SymbolTable(offset, spread[column + step * kWarpThreads]);
    const std::array<int16_t, Steps> run = reader.Next(tables);
#pragma unroll
    for (size_t step = 0; step < Steps; ++step) symbols[column + step * kWarpThreads] = run[step];
  }
  return column;
}

using LevelsByWarp = std::array<std::array<uint32_t, predictive::kLevels>, kBlockTokens / kWarpThreads>;

// Each thread of a block takes one row, and all must call.
__device__ uint32_t EarlierRowsOfLevel(uint32_t level, LevelsByWarp& counts) {
  uint32_t before = 0;
#pragma unroll
  for (uint32_t other = 0; other < predictive::kLevels; ++other) {
    const uint32_t votes = Vote(level == other);
    if (level == other) before = VotesBefore(votes);
    if (Lane() == 0) counts[WarpInBlock()][other] = CountBits(votes);
  }
  __syncthreads();
  for (uint32_t warp = 0; warp < WarpInBlock(); ++warp) before += counts[warp][level];
  __syncthreads();
  return before;
}

}  // namespace

__global__ void OpenFrames(DecodePass pass) {
  constexpr uint32_t kFlagsAside = 0xFEFEFFFF;
  __shared__ StreamReader::Ring ring;
  const DecodeArgs args = pass.spans[blockIdx.z];
  if (blockIdx.y >= args.frames) return;
  const Frame frame = args.batch.frames[blockIdx.y];
  OpenedFrame& opened = args.opened[blockIdx.y];
  FrameStatus status = CheckOpening(frame, predictive::kPayloadVersion | uint32_t{args.span.quality} << 8,
                                    kPredictiveOpeningBytes, kFlagsAside);
  uint32_t streams = 0;
  if (status == FrameStatus::kOk) {
    PayloadOpener opener(args, frame);
    if (opener.ReadIds() && opener.ReadExactRows()) streams = opener.FindStreams(opened);
    if (streams == 0 || !opener.ReadHeaders(opened, ring)) status = FrameStatus::kDamaged;
  }
  if (Lane() > 0) return;
  args.batch.reports[blockIdx.y].status = status;
  if (status == FrameStatus::kOk) opened.streams = streams;
}

__global__ void PlaceRows(DecodePass pass) {
  __shared__ std::array<uint32_t, kBlockTokens> ids;
  __shared__ LevelsByWarp counts;
  const DecodeArgs args = pass.spans[blockIdx.z];
  if (blockIdx.y >= args.frames) return;
  const uint32_t row = threadIdx.x;
  const bool has_row = row < CodedRows(args.batch.frames[blockIdx.y]);
  const bool opened = FrameIsSound(args.batch);
  RowPlan plan = FindRepeat(args.ids[RowIndex(row)], ids);
  if (!opened) return;
  for (uint32_t group = 0; group < args.span.group_count; ++group) {
    const size_t index = PlanIndex(args.span, group, row);
    if (has_row) plan.header = args.plans[index].header;
    const uint32_t before = EarlierRowsOfLevel(plan.header.level, counts);
    if (!has_row) continue;

    const LevelPlace place = args.levels[index / kBlockTokens * predictive::kLevels + plan.header.level];
    if (before >= place.rows) {  // The host counted the levels in other bytes than these.
      args.batch.reports[blockIdx.y].status = FrameStatus::kDamaged;
      args.opened[blockIdx.y].streams = 0;
    }
    SetLevel(args.span.groups[group], plan.header.level, plan);
    plan.padded_columns = static_cast<uint16_t>(place.padded_columns);
    plan.symbols = place.first_factor + before * (args.lead + place.padded_columns) + args.lead;
    args.plans[index] = plan;
    args.positions[index] = args.exact_at[index] != 0 ? kNoPosition : place.first_position + before;
  }
}

__global__ void DecodeStreams(DecodePass pass) {
  __shared__ SlotIndex slot_index;
  __shared__ std::array<StreamReader::Ring, kBlockStreams> rings;
  const DecodeArgs args = pass.spans[blockIdx.z];
  if (blockIdx.y >= args.frames) return;
  const OpenedFrame& opened = args.opened[blockIdx.y];
  const uint32_t streams = opened.streams;
  if (blockIdx.x * kBlockStreams >= streams) return;
  for (uint32_t index = threadIdx.x; index < sizeof(SlotIndex) / sizeof(uint4); index += kBlockStreams * kWarpThreads)
    reinterpret_cast<uint4*>(&slot_index)[index] = reinterpret_cast<const uint4*>(args.span.slot_index)[index];
  __syncthreads();
  const uint32_t stream = StreamInGrid();
  if (stream >= streams) return;

  const Frame frame = args.batch.frames[blockIdx.y];
  StreamReader reader(slot_index, args.span.entries, frame.payload + opened.stream_at[stream], rings[WarpInBlock()]);
  const bool can_start = reader.can_start();
  if (stream == 0) reader.Resume(opened);
  const uint32_t rows = CodedRows(frame);
  const uint32_t count = can_start ? args.span.group_count * rows : 0;
  for (uint32_t first = stream; first < count; first += kWarpThreads * streams) {
    // Each lane fetches one of the stream's next rows.
    const uint32_t index = Min(first + Lane() * streams, count - 1);
    const RowPlan own = args.plans[PlanIndex(args.span, index / rows, index % rows)];
    const auto own_spread = reinterpret_cast<uintptr_t>(args.span.groups[index / rows].spread);
    for (uint32_t lane = 0; lane < kWarpThreads && first + lane * streams < count; ++lane) {
      const auto shared = [lane](auto value) { return __shfl_sync(kAllLanes, value, static_cast<int>(lane)); };
      const uint32_t columns = shared(uint32_t{own.columns});
      const int32_t offset = shared(own.header.table_offset());
      const auto* const spread =
          reinterpret_cast<const uint8_t*>(shared(own_spread));  // NOLINT(performance-no-int-to-ptr)
      int16_t* const symbols = args.symbols + shared(own.symbols);
      const uint32_t rest =
          ReadRuns<StreamReader::kLongestRun>(reader, 0, columns, offset, spread + Lane(), symbols + Lane());
      ReadRuns<1>(reader, rest, columns, offset, spread + Lane(), symbols + Lane());
    }
  }
  const bool sound = reader.finished() && can_start;
  if (!sound && Lane() == 0) args.batch.reports[blockIdx.y].status = FrameStatus::kDamaged;
}

}  // namespace kvtrie::cuda
