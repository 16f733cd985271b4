// What the kernels of the codec predictive share. A SpanBatch holds frames of one span. Its matrices have kBlockTokens
// rows for each frame, which count from the frame's first coded token.
#pragma once

#include <array>

#include "common/base/limits.h"
#include "kernels/cuda/device/frames.h"
#include "kernels/format/predictive.h"
#include "kernels/format/rans.h"

namespace kvtrie::cuda {

// One of a rank's own values in a group.
struct alignas(16) Column {
  uint32_t slot = 0;
  uint32_t dim = 0;
  int32_t apart = 0;  // From it to the other of its RoPE pair, or zero.
  uint32_t pair = 0;  // In a row of turns.
};

// How RoPE turns two octets: not at all, each value with its neighbour, or with that of the other octet.
enum class Turning : uint8_t { kNone, kNeighbours, kHalves, kIrregular };

// The own columns that one thread moves between the pages and a product: two runs of eight in one slot, which may be
// the same. An irregular run is alone, and its columns go one by one.
struct OctetPair {
  uint32_t first = 0;
  uint32_t second = 0;
  Turning turning = Turning::kIrregular;
};

struct GroupTables {
  uint32_t first_column = 0;  // In a row of the span.
  uint32_t width = 0;
  const Column* own = nullptr;
  uint32_t own_width = 0;
  uint32_t own_stride = 0;                 // Padded, for products.
  const OctetPair* octet_pairs = nullptr;  // They cover the padding too.
  uint32_t octet_pair_count = 0;

  std::array<uint16_t, predictive::kLevels> columns{};  // By level.
  uint32_t widest = 0;
  const uint8_t* spread = nullptr;
  const int8_t* taps = nullptr;  // [match length * kContexts + context][tap_stride]
  uint32_t tap_stride = 0;

  uint32_t chain_rows = 0;
  uint32_t first_chained = 0;
  uint32_t chained = 0;  // None in a span's last group.
  const float* chain_scale = nullptr;
  const float* chain_gain = nullptr;
};

// Tables of 4,096 slots would not stay in the first cache, so a slot's letter is found by counting those that begin
// before it. Each element stands for 32 slots.
struct alignas(16) SlotIndex {
  static constexpr uint32_t kWordsOfTable = rans::kSlots / 32;
  static constexpr size_t kWords = size_t{predictive::kTables} * kWordsOfTable;

  std::array<uint32_t, kWords> starts;       // A bit for each slot at which a letter begins.
  std::array<uint16_t, kWords> first_entry;  // That of the first of those letters.
};

// How an encoder codes one letter under one table. That of a letter with no frequency is the escape's.
struct alignas(8) LetterCode {
  // The default changes no state.
  constexpr LetterCode() : LetterCode(rans::kSlots, 0, false) {}

  constexpr LetterCode(uint32_t frequency, uint32_t first_slot, bool escapes) {
    uint32_t shift = 0;
    while (1U << shift < frequency) ++shift;
    reciprocal = static_cast<uint32_t>(((uint64_t{1} << (31 + shift)) + frequency - 1) / frequency);
    fields = shift | (escapes ? 32 : 0) | first_slot << 6 | frequency << 18;
  }

  [[nodiscard]] constexpr bool escapes() const { return (fields & 32) != 0; }
  [[nodiscard]] constexpr uint32_t first_slot() const { return (fields >> 6) % rans::kSlots; }
  [[nodiscard]] constexpr uint32_t frequency() const { return fields >> 18; }

  // Exact for any state, since those are below 2^31.
  [[nodiscard]] constexpr uint32_t DivideByFrequency(uint32_t state) const {
    return static_cast<uint32_t>(uint64_t{state << 1} * reciprocal >> 32) >> fields % 32;
  }

  uint32_t reciprocal = 0;
  uint32_t fields = 0;
};

struct SpanTables {
  const GroupTables* groups = nullptr;
  uint32_t group_count = 0;
  uint32_t chained_stride = 0;

  const int8_t* features = nullptr;  // [vocabulary][feature_count]
  uint32_t feature_count = 0;
  uint32_t vocabulary = 0;

  const float* frequencies = nullptr;  // Of each distinct RoPE, one after another.
  uint32_t pairs = 0;

  const LetterCode* letter_codes = nullptr;  // [table][letter]. Only for an encoder.
  const SlotIndex* slot_index = nullptr;
  const uint32_t* entries = nullptr;  // first slot | (frequency - 1) << 12 | letter << 24

  uint8_t quality = 0;
  float step = 0;
};

// One token in one group.
struct alignas(16) RowPlan {
  uint32_t symbols = 0;  // Where they begin.
  uint16_t columns = 0;
  uint16_t padded_columns = 0;  // Of its product. Only for a decoder.
  int16_t quarter = 0;
  predictive::TokenHeader header;
  uint8_t match = 0;
  uint8_t match_length = 0;
};

struct alignas(8) Turn {
  float cosine = 1;
  float sine = 0;
};

// An id that the frame carries has this bit too. One that an encoder is still to choose has all bits.
inline constexpr uint32_t kStandInBit = 1U << 31;
inline constexpr uint32_t kUnknownId = 0xFFFFFFFF;

// Among rows that are sorted by level, that of one which no product is wanted for.
inline constexpr uint32_t kNoPosition = 0xFFFFFFFF;

inline constexpr uint32_t kPredictiveOpeningBytes = predictive::kOpeningBytes;
inline constexpr uint32_t kExactRowHeadBytes = 3;
inline constexpr uint32_t kStreamHeadBytes = 8 + 4 * rans::kLanes;

// A stream keeps its warp for long. Spread over all multiprocessors, such warps would hold up other streams' products,
// each block of which needs a whole one.
inline constexpr uint32_t kBlockStreams = 16;

struct SpanBatch {
  Batch batch;
  SpanTables span;
  uint32_t* ids = nullptr;       // [frame][row]
  Turn* turns = nullptr;         // [frame][row][pair]
  RowPlan* plans = nullptr;      // [frame][group][row]
  uint32_t* exact_at = nullptr;  // Likewise: where in the payload a row's values lie as they are, or zero.
  int16_t* symbols = nullptr;

  // [frame][row][sum_stride]: the chain's sums, which a column's walk replaces with its novelty.
  int32_t* sums = nullptr;
  uint32_t sum_stride = 0;
  int8_t* chained = nullptr;  // [frame][row][chained_stride]
};

}  // namespace kvtrie::cuda
