// From the bytes of a predictive payload to its symbols. Nothing here trusts them.
#include "kernels/cuda/device/predictive_decode.h"
#include "kernels/cuda/device/span.cuh"

namespace kvtrie::cuda {
namespace {

// A warp decodes a stream 32 symbols at a time. Its size must be known to match its counts.
class StreamReader {
 public:
  __device__ StreamReader(const SlotWord* slot_words, const uint32_t* entries, const uint8_t* stream)
      : slot_words_(slot_words),
        entries_(entries),
        words_(stream + kStreamHeadBytes),
        word_count_(LoadField(stream, 4)),
        escape_count_(LoadField(stream + 4, 4)),
        state_(LoadField(stream + 8 + size_t{4} * Lane(), 4)) {
    Seek(0);
  }

  [[nodiscard]] __device__ bool can_start() const {
    return Vote(state_ < rans::kLowestState || state_ >> 31 != 0) == 0;
  }

  [[nodiscard]] __device__ bool finished() const {
    return Vote(state_ != rans::kLowestState) == 0 && first_held_ + held_taken_ == word_count_ &&
           escapes_taken_ == escape_count_;
  }

  __device__ void Pause(OpenedFrame& opened) const {
    opened.states[Lane()] = state_;
    if (Lane() > 0) return;
    opened.words_taken = first_held_ + held_taken_;
    opened.escapes_taken = escapes_taken_;
  }

  __device__ void Resume(const OpenedFrame& opened) {
    state_ = opened.states[Lane()];
    escapes_taken_ = opened.escapes_taken;
    Seek(opened.words_taken);
  }

  __device__ int16_t Next(uint32_t table) {
    const uint32_t slot = state_ % rans::kSlots;
    const SlotWord word = slot_words_[table * (rans::kSlots / 32) + slot / 32];
    const uint32_t entry = entries_[word.first_entry + CountBits(word.starts << (31 - slot % 32)) - 1];
    state_ = state_ / rans::kSlots * ((entry >> 12) % rans::kSlots + 1) + slot - entry % rans::kSlots;

    const auto letter = static_cast<int>(entry >> 24);
    const uint32_t hungry = Vote(state_ < rans::kLowestState);
    const uint32_t escaped = Vote(letter == rans::kEscapeLetter);
    const uint32_t place = held_taken_ + VotesBefore(hungry);
    const uint32_t both = __shfl_sync(kAllLanes, held_, static_cast<int>(place % kWarpThreads));
    if (state_ < rans::kLowestState)
      state_ = state_ << rans::kWordBits | (place < kWarpThreads ? both & 0xFFFF : both >> 16);
    held_taken_ += CountBits(hungry);
    if (held_taken_ >= kWarpThreads) Advance();

    auto symbol = static_cast<uint32_t>(letter - rans::kZeroLetter);
    if (escaped != 0) {
      const uint32_t escape = escapes_taken_ + VotesBefore(escaped);
      escapes_taken_ += CountBits(escaped);
      if (letter == rans::kEscapeLetter) symbol = escape < escape_count_ ? Load(word_count_ + escape).value() : 0;
    }
    return static_cast<int16_t>(symbol);
  }

 private:
  // Its bytes stay apart until they are needed, since joining them would wait for memory.
  struct Word {
    uint32_t low = 0;
    uint32_t high = 0;

    [[nodiscard]] __device__ uint32_t value() const { return low | high << 8; }
  };

  [[nodiscard]] __device__ Word Load(uint32_t index) const {
    return {words_[size_t{2} * index], words_[size_t{2} * index + 1]};
  }

  [[nodiscard]] __device__ Word LoadOwn(uint32_t turn) const {
    const uint32_t index = first_held_ + turn * kWarpThreads + Lane();
    return index < word_count_ ? Load(index) : Word();
  }

  __device__ void Seek(uint32_t word) {
    first_held_ = word;
    held_ = LoadOwn(0).value() | LoadOwn(1).value() << 16;
    coming_ = LoadOwn(2);
  }

  __device__ void Advance() {
    first_held_ += kWarpThreads;
    held_taken_ -= kWarpThreads;
    held_ = held_ >> 16 | coming_.value() << 16;
    coming_ = LoadOwn(2);
  }

  const SlotWord* slot_words_;
  const uint32_t* entries_;
  const uint8_t* words_;  // The escapes follow them.
  uint32_t word_count_;
  uint32_t escape_count_;
  uint32_t state_;
  uint32_t escapes_taken_ = 0;

  // The warp holds 64 words, two in each lane, and has asked for the next 32.
  uint32_t first_held_ = 0;
  uint32_t held_taken_ = 0;
  uint32_t held_ = 0;
  Word coming_;
};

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

  __device__ bool ReadHeaders(OpenedFrame& opened) {
    using predictive::TokenHeader;
    StreamReader reader(args_.span.slot_words, args_.span.entries, frame_.payload + opened.stream_at[0]);
    if (!reader.can_start()) return false;
    const uint32_t count = args_.span.group_count * rows_;
    for (uint32_t index = Lane(); index - Lane() < count; index += kWarpThreads) {
      const int symbol = reader.Next(predictive::kHeaderTable);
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

}  // namespace

__global__ void OpenFrames(DecodeArgs args) {
  constexpr uint32_t kFlagsAside = 0xFEFEFFFF;
  const Frame frame = args.batch.frames[blockIdx.y];
  OpenedFrame& opened = args.opened[blockIdx.y];
  FrameStatus status = CheckOpening(frame, predictive::kPayloadVersion | uint32_t{args.span.quality} << 8,
                                    kPredictiveOpeningBytes, kFlagsAside);
  uint32_t streams = 0;
  if (status == FrameStatus::kOk) {
    PayloadOpener opener(args, frame);
    if (opener.ReadIds() && opener.ReadExactRows()) streams = opener.FindStreams(opened);
    if (streams == 0 || !opener.ReadHeaders(opened)) status = FrameStatus::kDamaged;
  }
  if (Lane() > 0) return;
  args.batch.reports[blockIdx.y].status = status;
  if (status == FrameStatus::kOk) opened.streams = streams;
}

__global__ void PlaceRows(DecodeArgs args) {
  __shared__ std::array<uint32_t, kBlockTokens> ids;
  __shared__ std::array<uint8_t, kBlockTokens> levels;
  const uint32_t row = threadIdx.x;
  const bool has_row = row < CodedRows(args.batch.frames[blockIdx.y]);
  const bool opened = FrameIsSound(args.batch);
  ids[row] = args.ids[RowIndex(row)];
  __syncthreads();
  if (!opened) return;
  RowPlan plan = has_row ? FindRepeat(ids.data(), row) : RowPlan();
  for (uint32_t group = 0; group < args.span.group_count; ++group) {
    const size_t index = PlanIndex(args.span, group, row);
    if (has_row) plan.header = args.plans[index].header;
    levels[row] = plan.header.level;
    __syncthreads();
    uint32_t before = 0;
    for (uint32_t earlier = 0; has_row && earlier < row; ++earlier) before += levels[earlier] == levels[row] ? 1U : 0U;
    __syncthreads();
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
    args.positions[index] = place.first_position + before;
  }
}

__global__ void DecodeStreams(DecodeArgs args) {
  constexpr uint32_t kSlotWords = (predictive::kLastSymbolTable + 1) * rans::kSlots / 32;
  __shared__ std::array<uint4, kSlotWords * sizeof(SlotWord) / sizeof(uint4)> slot_words;
  const OpenedFrame& opened = args.opened[blockIdx.y];
  const uint32_t streams = opened.streams;
  if (blockIdx.x * kBlockStreams >= streams) return;
  for (uint32_t index = threadIdx.x; index < slot_words.size(); index += kBlockStreams * kWarpThreads)
    slot_words[index] = reinterpret_cast<const uint4*>(args.span.slot_words)[index];
  __syncthreads();
  const uint32_t stream = StreamInGrid();
  if (stream >= streams) return;

  const Frame frame = args.batch.frames[blockIdx.y];
  StreamReader reader(reinterpret_cast<const SlotWord*>(slot_words.data()), args.span.entries,
                      frame.payload + opened.stream_at[stream]);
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
      uint8_t next_spread = spread[Lane()];
      for (uint32_t column = Lane(); column < columns; column += kWarpThreads) {
        const uint32_t table = SymbolTable(offset, next_spread);
        if (column + kWarpThreads < columns) next_spread = spread[column + kWarpThreads];
        symbols[column] = reader.Next(table);
      }
    }
  }
  const bool sound = reader.finished() && can_start;
  if (!sound && Lane() == 0) args.batch.reports[blockIdx.y].status = FrameStatus::kDamaged;
}

}  // namespace kvtrie::cuda
