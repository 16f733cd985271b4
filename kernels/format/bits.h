// A stream of fields of any width, lowest bit first.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "common/base/bytes.h"

namespace kvtrie {

// It writes to memory of the caller's, which needs eight bytes to spare. A copy stays in registers through a loop.
class BitWriter {
 public:
  explicit BitWriter(uint8_t* start) : start_(start), next_(start) { std::memset(start, 0, sizeof(pending_)); }

  // At most 32 bits, with none set above `count`.
  void Write(uint32_t bits, int count) {
    pending_ |= uint64_t{bits} << filled_;
    filled_ += static_cast<uint32_t>(count);
    std::memcpy(next_, &pending_, sizeof(pending_));
    next_ += filled_ / 8;
    pending_ >>= filled_ & ~7U;
    filled_ %= 8;
  }

  // A u32 count of words, then the words.
  void AppendTo(Bytes& out) const {
    const size_t bytes = RoundUp(static_cast<size_t>(next_ - start_) + (filled_ > 0 ? 1 : 0), sizeof(uint32_t));
    AppendField(out, static_cast<uint32_t>(bytes / sizeof(uint32_t)));
    AppendBytes(out, {start_, bytes});
  }

 private:
  uint8_t* start_;
  uint8_t* next_;
  uint64_t pending_ = 0;
  uint32_t filled_ = 0;
};

// Past its end it yields zeros.
class BitReader {
 public:
  explicit BitReader(FieldReader& reader) : bytes_(reader.Take(sizeof(uint32_t) * reader.Read<uint32_t>())) {}

  [[nodiscard]] uint32_t Peek() const {
    uint64_t window = 0;
    const size_t first = position_ / 8;
    if (first + sizeof(window) <= bytes_.size()) [[likely]] {
      std::memcpy(&window, &bytes_[first], sizeof(window));
    } else if (first < bytes_.size()) {
      for (size_t index = bytes_.size(); index-- > first;) window = window << 8 | bytes_[index];
    }
    return static_cast<uint32_t>(window >> position_ % 8);
  }

  void Skip(int count) { position_ += static_cast<size_t>(count); }

  // Fewer than 32 bits.
  uint32_t Read(int count) {
    const uint32_t bits = Peek() & ((1U << count) - 1);
    Skip(count);
    return bits;
  }

  // Whether what was read ends in the last word.
  [[nodiscard]] bool finished() const { return (position_ + 31) / 32 * sizeof(uint32_t) == bytes_.size(); }

 private:
  ByteSpan bytes_;
  size_t position_ = 0;
};

}  // namespace kvtrie
