#pragma once

#include <string_view>
#include <vector>

#include "common/base/limits.h"
#include "common/base/result.h"

namespace kvtrie {

inline constexpr size_t kMaxRequestBlocks = kMaxPromptTokens / kLinkTokens;

struct TraceLine {
  double milliseconds = 0;
  std::vector<uint64_t> ids;
  std::vector<float> log_probs;
  std::vector<uint64_t> link_ids;  // For each 16 tokens of the prompt's head, or none.
  uint32_t block_tokens = 0;       // Zero if it does not say.
  uint64_t tokens = 0;             // Likewise.
};

// `milliseconds` stands for a line without a timestamp.
Result<TraceLine> ParseTraceLine(std::string_view text, double milliseconds);

}  // namespace kvtrie
