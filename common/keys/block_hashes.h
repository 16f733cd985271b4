#pragma once

#include <algorithm>
#include <vector>

#include "common/base/token_range.h"

namespace kvtrie {

inline constexpr uint32_t kMinHashedTokens = 8;

// An engine's own names for the blocks of a prompt, by which routers know them. No read depends on them.
struct BlockHashes {
  std::vector<uint64_t> hashes;              // From the prompt's start. They may stop short of its end.
  uint32_t block_tokens = kMinHashedTokens;  // With fewer than that, the hashes are left out.

  [[nodiscard]] std::vector<uint64_t> EndingIn(TokenRange range) const {
    if (block_tokens < kMinHashedTokens) return {};
    const auto at = [this](uint32_t token) {
      return hashes.begin() + std::min<ptrdiff_t>(token / block_tokens, std::ssize(hashes));
    };
    return {at(range.begin), at(range.end)};
  }
};

}  // namespace kvtrie
