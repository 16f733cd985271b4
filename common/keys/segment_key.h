// How a client names tokens to a node.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "common/base/bytes.h"
#include "common/base/geometry.h"
#include "common/keys/key_chain.h"

namespace kvtrie {

// The keys of a prompt along one placement range: from where a block begins or is split, up to some token in that
// block.
struct BlockPath {
  TokenRange range;      // Begins on a multiple of kLinkTokens. An empty one only lists the short links that follow.
  Link placement_key{};  // Places the placement range on its nodes, and keeps it apart from other placement ranges that
                         // have the same links.
  Link anchor{};         // Ends at range.begin.
  std::array<Link, kBlockLinks> slots{};

  static BlockPath Along(const KeyChain& keys, TokenRange range, const Link& placement_key) {
    BlockPath path = {range, placement_key, keys.At(range.begin)};
    for (uint32_t index = 0; index < range.links(); ++index) path.slots[index] = keys.At(range.LinkEnd(index));
    return path;
  }

  // The placement range that a split at range.begin leads to. Its placement key is its first link.
  static BlockPath PastSplit(const KeyChain& keys, TokenRange range) {
    return Along(keys, range, keys.At(range.LinkEnd(0)));
  }

  // The first placement range of the block that holds token `end - 1`. Its placement key is its first link too, unless
  // that is short: a longer prompt does not know such a link, and looks for it at the anchor.
  static BlockPath To(const KeyChain& keys, uint32_t end) {
    const TokenRange range = {(end - 1) / kBlockTokens * kBlockTokens, end};
    return range.size() < kLinkTokens ? Along(keys, range, keys.At(range.begin)) : PastSplit(keys, range);
  }

  // Lists the prompts that end within a link of the block's start.
  static BlockPath ShortLinksAt(const KeyChain& keys, uint32_t begin) {
    return Along(keys, {begin, begin}, keys.At(begin));
  }

  [[nodiscard]] std::span<const Link> links() const { return std::span(slots).first(range.links()); }

  // The last full link that ends at or before `position`.
  [[nodiscard]] const Link& FullLinkAt(uint32_t position) const {
    const uint32_t count = (position - range.begin) / kLinkTokens;
    return count == 0 ? anchor : slots[count - 1];
  }

  // The same placement range up to `end`, where `last` ends.
  [[nodiscard]] BlockPath CutAt(uint32_t end, const Link& last) const {
    BlockPath cut = *this;
    cut.range.end = end;
    if (end > range.begin) cut.slots[cut.range.links() - 1] = last;
    return cut;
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
  uint32_t branches = 0;               // The segments that go on from `end`.
  bool split = false;                  // One of them is a split marker.
  std::vector<ShortLink> short_links;  // These go on from `end`, in this prompt or in others.
};

// Says where a segment belongs in the trie, and what it needs to be whole and readable.
struct SegmentKey {
  BlockPath path;  // Up to the segment's end.
  uint32_t begin = 0;
  Link parent{};  // Ends at `begin`.
  Part whole;     // What its parts must tile.
  std::optional<Digest> profile;
  std::vector<uint64_t> block_hashes;  // Of the engine's blocks that end in it.

  [[nodiscard]] TokenRange range() const { return {begin, path.range.end}; }
  [[nodiscard]] std::span<const Link> own_links() const { return path.links().last(range().links()); }
};

// A split marker says that a block is split after a full link. It is a segment of one token, under a link that no
// prompt has, so it is stored, copied and evicted like any other.
inline Link SplitMarkerLink(Link split) {
  for (uint8_t& byte : split) byte = static_cast<uint8_t>(~byte);
  return split;
}

inline SegmentKey SplitMarkerAt(const BlockPath& placement, uint32_t position) {
  const Link& split = placement.FullLinkAt(position);
  return {placement.CutAt(position + 1, SplitMarkerLink(split)), position, split, {0, 1, 0, 1}, std::nullopt};
}

}  // namespace kvtrie
