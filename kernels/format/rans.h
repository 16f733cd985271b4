// The entropy stream: interleaved rANS with static tables. docs/formats.md describes it.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "common/base/bytes.h"
#include "common/base/result.h"
#include "kernels/format/matrix.h"

namespace kvtrie::rans {

inline constexpr uint32_t kLanes = 32;
inline constexpr int kPrecisionBits = 12;
inline constexpr uint32_t kSlots = 1 << kPrecisionBits;
inline constexpr int kWordBits = 16;

// A state lies in [2^15, 2^31), so that SIMD units can treat it as signed.
inline constexpr uint32_t kLowestState = 1 << 15;

// The encoder emits a word when a state reaches its symbol's frequency shifted by this much.
inline constexpr int kEmitShift = 31 - kPrecisionBits;

// A symbol's letter is its value plus kZeroLetter. Any value that has no letter, or whose letter has no frequency in
// its table, is coded as the escape and stored beside the stream.
inline constexpr int kLetters = 256;
inline constexpr int kZeroLetter = 128;
inline constexpr int kEscapeLetter = 0;

class Tables {
 public:
  // One row of kLetters frequencies for each table. A row sums to kSlots, and its escape is not zero.
  static Result<Tables> Make(MatrixView<const int16_t> frequencies);

  // Indexed by table * kLetters + letter: frequency | first slot << 16.
  [[nodiscard]] const int32_t* by_letter() const { return by_letter_.data(); }

  // Indexed by table * kSlots + slot: (frequency - 1) | (slot - first slot) << 12 | letter << 24.
  [[nodiscard]] const int32_t* by_slot() const { return by_slot_.data(); }

 private:
  std::vector<int32_t> by_letter_;
  std::vector<int32_t> by_slot_;
};

// Symbols in stream order. Symbol i goes to lane i % kLanes, under table tables[i] + table_offset, clamped to
// [0, last_table].
struct Row {
  int16_t* symbols = nullptr;
  const uint8_t* tables = nullptr;
  int32_t table_offset = 0;
  int32_t last_table = 0;
  uint32_t count = 0;  // A multiple of kLanes.
};

struct Stream {
  std::array<uint32_t, kLanes> states{};
  std::vector<uint16_t> words;
  std::vector<int16_t> escapes;

  void AppendTo(Bytes& out) const;

  bool operator==(const Stream&) const = default;
};

// A stream that is being decoded.
class Cursor {
 public:
  // `bytes` must hold one stream and nothing more. It copies only as much as `most_symbols` can take.
  static Result<Cursor> Open(ByteSpan bytes, uint32_t most_symbols = UINT32_MAX);

  // Takes the bytes of the next stream.
  static ByteSpan Delimit(FieldReader& reader);

  [[nodiscard]] uint32_t* states() { return stream_.states.data(); }

  // The next words. Unless overran(), kLanes of them can be read, with zeros past the end of the stream.
  [[nodiscard]] const uint16_t* words() const { return stream_.words.data() + words_taken_; }
  void SkipWords(size_t count) { words_taken_ += count; }

  int16_t TakeEscape() {
    const size_t index = escapes_taken_++;
    return index < stream_.escapes.size() ? stream_.escapes[index] : int16_t{0};
  }

  [[nodiscard]] bool overran() const { return words_taken_ > word_count_ || escapes_taken_ > stream_.escapes.size(); }

  // Whether the stream is used up and every lane is back where its encoder began.
  [[nodiscard]] bool finished() const;

 private:
  Stream stream_;
  size_t word_count_ = 0;
  size_t words_taken_ = 0;
  size_t escapes_taken_ = 0;
};

}  // namespace kvtrie::rans
