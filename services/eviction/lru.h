#pragma once

#include <absl/container/flat_hash_map.h>

#include <list>

#include "common/base/sharded_map.h"
#include "services/eviction/policy.h"

namespace kvtrie {

// Least recently used, tails first: an entry always goes before its parent, without which it is of no use.
class LruPolicy final : public EvictionPolicy {
 public:
  void Add(const Newcomer& newcomer) override;
  void Observe(const Visit& visit) override;
  void Touch(std::span<const EntryId> path) override;
  void Shelter(std::span<const EntryId> path) override { Touch(path); }
  void PassOver(EntryId victim) override { Touch({&victim, 1}); }
  void Remove(EntryId entry) override;
  EntryId Victim(EntryId /*spared*/) override { return order_.empty() ? kNoEntry : order_.front(); }
  [[nodiscard]] bool Doubts(SegmentName /*name*/) const override { return false; }
  [[nodiscard]] PolicyState standing() const override { return {.trust = 0}; }

 private:
  std::list<EntryId> order_;  // The next victim first.
  ShardedMap<absl::flat_hash_map<EntryId, std::list<EntryId>::iterator>> places_;
};

}  // namespace kvtrie
