// Attention dwells on the last tokens of a prompt, so after a lossy hit the engine computes those itself.
#pragma once

#include <cstdint>

#include "common/base/bytes.h"
#include "common/base/limits.h"

namespace kvtrie {

// Calibration counts on it, so it is part of what a lossy quality promises.
inline constexpr uint32_t kRecomputedTokens = 64;

// How much of a prompt a lossy hit may load. It ends at a link, so it may leave up to 15 tokens fewer.
constexpr uint32_t LoadableTokens(uint32_t prompt_tokens) {
  return prompt_tokens > kRecomputedTokens
             ? static_cast<uint32_t>(RoundUp(prompt_tokens - kRecomputedTokens, kLinkTokens))
             : 0;
}

}  // namespace kvtrie
