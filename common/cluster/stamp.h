// What eviction makes of one lookup of one prompt. Each node sees only its own blocks, so the client merges their
// stamps, and gives the result to those that had another. docs/eviction.md has the method.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace kvtrie {

struct Stamp {
  uint32_t known_tokens = 0;         // The end of the last block that an earlier request has named.
  uint64_t prompt_class = 0;         // What follows from that block. Only nodes read it.
  uint32_t hit_tokens = UINT32_MAX;  // Where the hit ends.
  uint32_t lru_tokens = UINT32_MAX;  // Where it would end under LRU.

  void Merge(const Stamp& other) {
    // Ties are broken by value, so that the order of the answers does not matter.
    if (std::pair(other.known_tokens, other.prompt_class) > std::pair(known_tokens, prompt_class)) {
      known_tokens = other.known_tokens;
      prompt_class = other.prompt_class;
    }
    hit_tokens = std::min(hit_tokens, other.hit_tokens);
    lru_tokens = std::min(lru_tokens, other.lru_tokens);
  }

  [[nodiscard]] int64_t lead() const { return int64_t{hit_tokens} - lru_tokens; }
};

// A node's own stamp, which it acts on unless it is given another.
struct ProposedStamp {
  Stamp stamp;
  uint64_t visit = 0;  // The node's name for the lookup. Zero if it takes no other stamp.

  [[nodiscard]] bool IsChangedBy(const Stamp& merged) const {
    return visit != 0 && (merged.prompt_class != stamp.prompt_class || merged.lead() != stamp.lead());
  }
};

}  // namespace kvtrie
