#pragma once

#include <cstdint>

#include "common/base/limits.h"

namespace kvtrie {

// Tokens [begin, end) of a prompt.
struct TokenRange {
  uint32_t begin = 0;
  uint32_t end = 0;

  [[nodiscard]] uint32_t size() const { return end - begin; }

  // Whether a segment may hold this range: not empty, and inside one block.
  [[nodiscard]] bool IsSegment() const {
    return begin < end && end <= kMaxPromptTokens && begin / kBlockTokens == (end - 1) / kBlockTokens;
  }

  // How many links end inside (begin, end], counting a short one at `end`.
  [[nodiscard]] uint32_t links() const { return (end + kLinkTokens - 1) / kLinkTokens - begin / kLinkTokens; }

  // Where the index-th of those links ends.
  [[nodiscard]] uint32_t LinkEnd(uint32_t index) const {
    const uint32_t boundary = (begin / kLinkTokens + index + 1) * kLinkTokens;
    return boundary < end ? boundary : end;
  }

  bool operator==(const TokenRange&) const = default;
};

}  // namespace kvtrie
