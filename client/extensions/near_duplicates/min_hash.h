// Picks phrases by their content, so that two prompts pick the same ones wherever they have the same text.
#pragma once

#include <span>
#include <vector>

#include "common/keys/key_chain.h"

namespace kvtrie::near {

// A MinHash key is the phrase with the least hash of those that end in a reach of tokens.
inline constexpr uint32_t kMinHashTokens = 8;
inline constexpr uint32_t kMinHashReach = 64;

struct MinHashKey {
  uint32_t end = 0;
  Link key{};  // Of the phrase under the prompt's root.
};

uint64_t HashOf(std::span<const Token> phrase);

// By which a segment is found: one for each reach that it is cut into.
std::vector<MinHashKey> MinHashesToPost(const KeyChain& keys, TokenRange segment);

// Those of every reach that ends in the range, since another prompt may have been cut anywhere.
std::vector<MinHashKey> MinHashesToSeek(const KeyChain& keys, TokenRange range);

}  // namespace kvtrie::near
