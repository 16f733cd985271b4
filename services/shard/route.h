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

  const PrefixTrie* trie = nullptr;
  std::vector<SharedPendingWrite> hand_offs;  // All of the path's placement range.
  std::vector<PrefixTrie::Step> stored;
  std::vector<Awaited> awaited;  // They follow the stored ones.
  uint32_t end = 0;

  [[nodiscard]] uint32_t stored_end(const BlockPath& path) const {
    return stored.empty() ? path.range.begin : stored.back().end;
  }

  // What is stored or arriving of the path, and what goes on from that.
  [[nodiscard]] BlockMatch MatchOf(TenantNumber tenant, const BlockPath& path) const;
};

struct RouteQuery {
  const Tenant* tenant = nullptr;
  std::span<const BlockPath> paths;
  bool arriving = false;  // Whether hand-offs count.
  WallTime now;
};

// Visits the longest route for each path in turn, while its shard is locked. Returns the segments on them that have
// expired. Any thread may call.
std::vector<EntryId> FindRoutes(Shards& shards, const RouteQuery& query,
                                absl::FunctionRef<void(size_t path, const Route&)> visit);

}  // namespace kvtrie
