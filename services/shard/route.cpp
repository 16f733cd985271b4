#include "services/shard/route.h"

#include <algorithm>

namespace kvtrie {
namespace {

uint32_t CommonEnd(const BlockPath& one, const BlockPath& other) {
  if (one.range.begin != other.range.begin) return one.range.begin;
  const std::span<const Link> links = one.links();
  const auto count = static_cast<uint32_t>(std::ranges::mismatch(links, other.links()).in1 - links.begin());
  return count == 0 ? one.range.begin : std::min(one.range.LinkEnd(count - 1), other.range.end);
}

}  // namespace

void Route::Find(const BlockPath& path, const PrefixTrie& trie, std::span<const SharedPendingWrite> hand_offs) {
  awaited.clear();
  if (hand_offs.empty()) {
    stored.clear();
    end = trie.Walk(path, stored);
    return;
  }
  BlockPath rest = path;
  // From the tail: each hand-off that gets further than what is stored needs the tokens before its own.
  while (true) {
    stored.clear();
    Awaited best = {nullptr, end = trie.Walk(rest, stored)};
    for (const SharedPendingWrite& pending_write : hand_offs) {
      const SegmentKey& key = *pending_write->record.segment();
      const uint32_t common = CommonEnd(rest, key.path);
      if (common > best.end && common > key.begin) best = {pending_write, common};
    }
    if (!awaited.empty() && best.end != rest.range.end) awaited.clear();
    if (!best.pending_write) break;
    awaited.insert(awaited.begin(), best);
    const SegmentKey& key = *best.pending_write->record.segment();
    rest = rest.CutAt(key.begin, key.parent);
  }
  if (!awaited.empty()) {
    end = awaited.back().end;
  } else if (rest.range != path.range) {
    stored.clear();
    end = trie.Walk(path, stored);
  }
}

void AddShortLinks(const BlockPath& path, std::span<const SharedPendingWrite> hand_offs, BlockMatch& match) {
  for (const SharedPendingWrite& pending_write : hand_offs) {
    const BlockPath& theirs = pending_write->record.segment()->path;
    if (theirs.range.end % kLinkTokens != 0 && theirs.range.end > match.end &&
        theirs.range.end / kLinkTokens == match.end / kLinkTokens &&
        theirs.FullLinkAt(theirs.range.end) == path.FullLinkAt(match.end) &&
        match.short_links.size() < PrefixTrie::kMaxShortLinks) {
      match.short_links.push_back({theirs.range.end, theirs.links().back()});
    }
  }
}

}  // namespace kvtrie
