// Names opaque bytes, beside token KV.
#pragma once

#include "common/keys/segment_key.h"

namespace kvtrie {

// A node indexes an object as it does a segment of one token, so objects are placed, copied, leased and evicted as KV
// is.
inline constexpr TokenRange kObjectRange = {0, 1};

// An object is immutable: the first write of a key stands.
struct ObjectKey {
  Link group{};  // Places it. One lookup lists the names of a group's newest 64.
  Link name{};

  // Of a chain of one token.
  static ObjectKey Of(const KeyChain& chain) { return {chain.At(0), chain.At(kObjectRange.end)}; }

  // The path that matches nothing, and whose short links are that list.
  static BlockPath ListingOf(const Link& group) { return {{0, 0}, group, group}; }

  // Where a piece lies in the object's entry.
  static Part PartOf(uint32_t piece) { return {0, 1, piece, piece + 1}; }

  [[nodiscard]] BlockPath path() const { return {kObjectRange, group, group, {name}}; }
  [[nodiscard]] SegmentKey EntryOf(uint32_t pieces) const { return {path(), 0, group, {0, 1, 0, pieces}}; }
};

}  // namespace kvtrie
