#pragma once

#include "services/eviction/policy.h"

namespace kvtrie {

// Least recently used, tails first: an entry always goes before its parent, without which it is of no use.
class LruPolicy final : public EvictionPolicy {
 public:
  explicit LruPolicy(EvictableFinder find) : find_(std::move(find)) {}

  void Add(Evictable& entry, const Newcomer& newcomer) override;
  std::optional<ProposedStamp> Observe(const Visit& visit) override;
  void Touch(std::span<Evictable* const> path) override;
  void Shelter(std::span<Evictable* const> path) override { Touch(path); }
  void PassOver(Evictable& victim) override { Use(&victim); }
  void Remove(Evictable& entry) override;
  Evictable* Victim(EntryId spared) override;
  [[nodiscard]] bool Doubts(SegmentName /*name*/) const override { return false; }
  [[nodiscard]] PolicyState standing() const override { return {.trust = 0}; }

 private:
  void Use(Evictable* entry);

  const EvictableFinder find_;

  // The entries form a ring with these two: those that were reloaded and not used since, and then the others.
  Evictable end_of_reloaded_ = {kNoEntry, LruState{&end_, &end_}};
  Evictable end_ = {kNoEntry, LruState{&end_of_reloaded_, &end_of_reloaded_}};
};

}  // namespace kvtrie
