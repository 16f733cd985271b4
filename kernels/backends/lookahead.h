#pragma once

#include <span>

#include "common/base/bytes.h"
#include "kernels/backends/kv_rows.h"

namespace kvtrie {

// Memory that a later step will need. A step that only computes fetches it a line at a time, so that the two overlap.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(ByteSpan first, std::span<const ElementRun> then, size_t element_bytes)
      : current_(first), runs_(then), element_bytes_(element_bytes) {}

  void FetchLine() {
    if (offset_ >= current_.size()) {
      if (runs_.empty()) return;
      current_ = {runs_.front().data, runs_.front().count * element_bytes_};
      runs_ = runs_.subspan(1);
      offset_ = 0;
    }
    __builtin_prefetch(current_.data() + offset_, 0, kSecondCache);
    offset_ += kLineBytes;
  }

 private:
  static constexpr size_t kLineBytes = 64;
  static constexpr int kSecondCache = 2;

  ByteSpan current_;
  size_t offset_ = 0;
  std::span<const ElementRun> runs_;
  size_t element_bytes_ = 0;
};

}  // namespace kvtrie
