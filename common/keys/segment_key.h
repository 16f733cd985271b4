// How a client names tokens to a node.
#pragma once

#include <optional>
#include <vector>

#include "common/base/bytes.h"
#include "common/base/geometry.h"
#include "common/keys/key_chain.h"

namespace kvtrie {

// The keys of a prompt from the start of one block up to some token in it.
struct BlockPath {
  TokenRange range;         // Begins on a block boundary.
  Link anchor{};            // Ends at range.begin.
  std::vector<Link> links;  // range.links() of them.

  // The path through the block that holds token `end - 1`.
  static BlockPath To(const KeyChain& keys, uint32_t end) {
    const TokenRange range = {(end - 1) / kBlockTokens * kBlockTokens, end};
    return {range, keys.At(range.begin), keys.Links(range)};
  }

  // The last full link that ends at or before `position`.
  [[nodiscard]] const Link& FullLinkAt(uint32_t position) const {
    const uint32_t count = (position - range.begin) / kLinkTokens;
    return count == 0 ? anchor : links[count - 1];
  }
};

// A stored prefix that ends between two full links.
struct ShortLink {
  uint32_t end = 0;
  Link link{};
};

// What a node holds of a BlockPath.
struct BlockMatch {
  uint32_t end = 0;
  std::vector<ShortLink> short_links;  // These go on from `end`, in this prompt or in others.
};

// Says where a segment belongs in the trie, and what it needs to be whole and readable.
struct SegmentKey {
  BlockPath path;  // Up to the segment's end.
  uint32_t begin = 0;
  Link parent{};  // Ends at `begin`.
  Part whole;     // What its parts must tile.
  std::optional<Digest> profile;

  [[nodiscard]] TokenRange range() const { return {begin, path.range.end}; }
};

}  // namespace kvtrie
