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

void MakeLongest(TenantNumber tenant, const BlockPath& path, Route& route) {
  auto& [trie, hand_offs, stored, awaited, end] = route;
  awaited.clear();
  if (hand_offs.empty()) {
    stored.clear();
    end = trie->Walk(tenant, path, stored);
    return;
  }
  BlockPath rest = path;
  // From the tail: each hand-off that gets further than what is stored needs the tokens before its own.
  while (true) {
    stored.clear();
    Route::Awaited best = {nullptr, end = trie->Walk(tenant, rest, stored)};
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
    end = trie->Walk(tenant, path, stored);
  }
}

}  // namespace

BlockMatch Route::MatchOf(TenantNumber tenant, const BlockPath& path) const {
  BlockMatch match = trie->MatchAt(tenant, path, end);
  for (const SharedPendingWrite& pending_write : hand_offs) {
    const BlockPath& theirs = pending_write->record.segment()->path;
    if (theirs.range.end % kLinkTokens != 0 && theirs.range.end > match.end &&
        theirs.range.end / kLinkTokens == match.end / kLinkTokens &&
        theirs.FullLinkAt(theirs.range.end) == path.FullLinkAt(match.end) &&
        match.short_links.size() < PrefixTrie::kMaxShortLinks) {
      match.short_links.push_back({theirs.range.end, theirs.links().back()});
    }
  }
  return match;
}

std::vector<EntryId> FindRoutes(Shards& shards, const RouteQuery& query,
                                absl::FunctionRef<void(size_t path, const Route&)> visit) {
  std::vector<EntryId> expired;
  Route route;
  shards.Read(query.tenant->number, query.paths, [&](size_t index, const Shard& shard) {
    const BlockPath& path = query.paths[index];
    const auto is_of_path = [&](const SharedPendingWrite& one) {
      return one->record.segment()->path.placement_key == path.placement_key &&
             one->record.tenant == query.tenant->name;
    };
    route.trie = &shard.trie;
    route.hand_offs.clear();
    if (query.arriving) std::ranges::copy_if(shard.hand_offs, std::back_inserter(route.hand_offs), is_of_path);
    MakeLongest(query.tenant->number, path, route);
    for (const PrefixTrie::Step& step : route.stored) {
      if (EntryOf(step).HasExpiredBy(query.now)) expired.push_back(EntryOf(step).id);
    }
    visit(index, route);
  });
  return expired;
}

}  // namespace kvtrie
