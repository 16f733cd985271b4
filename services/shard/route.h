// The way along one path through stored segments and hand-offs that are still arriving.
#pragma once

#include <vector>

#include "services/shard/pending_writes.h"

namespace kvtrie {

struct Route {
  struct Awaited {
    SharedPendingWrite pending_write;
    uint32_t end = 0;
  };

  std::vector<PrefixTrie::Step> stored;
  std::vector<Awaited> awaited;  // They follow the stored ones.
  uint32_t end = 0;

  [[nodiscard]] uint32_t stored_end(const BlockPath& path) const {
    return stored.empty() ? path.range.begin : stored.back().end;
  }

  // Makes it the longest for `path`. `hand_offs` are those with the path's placement key.
  void Find(const BlockPath& path, const PrefixTrie& trie, std::span<const SharedPendingWrite> hand_offs);
};

// Adds the short links in which those hand-offs end, where they go on from the match.
void AddShortLinks(const BlockPath& path, std::span<const SharedPendingWrite> hand_offs, BlockMatch& match);

}  // namespace kvtrie
