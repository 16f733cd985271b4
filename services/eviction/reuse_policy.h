#pragma once

#include <absl/container/btree_map.h>

#include <vector>

#include "services/eviction/cluster_clock.h"
#include "services/eviction/history.h"
#include "services/eviction/lru_shadow.h"
#include "services/eviction/policy.h"
#include "services/eviction/recent_visits.h"
#include "services/eviction/reuse_model.h"
#include "services/eviction/turn.h"

namespace kvtrie {

// Evicts the leaf that promises the fewest hit tokens for each byte and tick. Only leaves go, so no entry is worth
// more than its parent. While LRU would have done better, it evicts as LRU does. docs/eviction.md has the method.
class ReusePolicy final : public EvictionPolicy {
 public:
  // `learning_bytes` bounds all of its memory but that for each stored entry.
  ReusePolicy(uint64_t learning_bytes, EvictableFinder find);

  void Add(Evictable& entry, const Newcomer& newcomer) override;
  std::optional<ProposedStamp> Observe(const Visit& visit) override;
  void Restamp(uint64_t visit, const Stamp& merged) override;
  void Touch(std::span<Evictable* const> path) override { KeepFor(path, 1); }
  void Shelter(std::span<Evictable* const> path) override { KeepFor(path, shadow_.Lifetime(now())); }
  void PassOver(Evictable& victim) override;
  void Remove(Evictable& entry) override;
  Evictable* Victim(EntryId spared) override;
  [[nodiscard]] bool Doubts(SegmentName name) const override;
  [[nodiscard]] PolicyState standing() const override;
  [[nodiscard]] std::optional<Learned> learned() const override;
  void Follow(const Learned* merged) override;
  void Restore(const Learned& earlier) override;

 private:
  [[nodiscard]] Evictable* Find(EntryId id) const;                        // Null unless it holds it.
  [[nodiscard]] Usage* UsageOf(Evictable* held, SegmentName name) const;  // Null if nothing is known of it.
  History::Memory& Recall(SegmentName name);

  [[nodiscard]] Tick now() const { return clock_.now(); }

  void Score(const Visit& visit, std::span<Usage* const> known, double part, Stamp& stamp);
  void AddLead(int64_t tokens, double part);
  void Record(const Visit& visit, const Turn& turn, std::span<Evictable* const> stored);
  [[nodiscard]] Tick ShelterAfter(const Visit& visit, const ReuseState& entry, bool continued) const;
  void RecordState(SegmentName name, const Evictable* follows, const Usage& rows);
  void Learn(const Visit& visit, const Turn& turn, size_t stop, SegmentName name, Usage& usage);
  void KeepFor(std::span<Evictable* const> path, Tick shelter);
  void Use(Evictable& entry, Tick sheltered_until);
  void Adopt(ReuseState& child, Evictable* parent);

  // A leaf is listed by its order, and by its worth or else its shelter. None of those may change meanwhile.
  void List(Evictable& entry);
  void Unlist(Evictable& entry);
  void Appraise(Evictable& leaf);
  void Review(int leaves);
  [[nodiscard]] float ChanceOfPrefix(const ReuseState& leaf) const;
  [[nodiscard]] float WorthOf(const Usage& usage) const;

  // The longest unused leaf goes, unless another has less than this share of its worth.
  [[nodiscard]] float Trust() const { return static_cast<float>(standing().trust); }

  const EvictableFinder find_;
  ReuseModel model_;
  RecentVisits recent_;
  History history_;
  LruShadow shadow_;
  ClusterClock clock_;
  LruScore score_;                         // This node's part.
  std::optional<LruScore> cluster_score_;  // Unless the node is alone.

  absl::btree_map<uint64_t, Evictable*> by_order_;
  absl::btree_map<std::pair<float, EntryId>, Evictable*> by_worth_;
  absl::btree_map<std::pair<Tick, EntryId>, Evictable*> by_shelter_;

  uint64_t reloads_ = 0;  // These two give the orders.
  uint64_t uses_ = UINT64_MAX / 2;
  uint64_t reviewed_ = 0;  // The order of the last leaf whose worth was brought up to date.
  uint64_t bytes_ = 0;
  uint64_t tokens_ = 0;
  float nodes_ = 1;
  float bar_ = 0;  // The worth of the latest victims.
};

}  // namespace kvtrie
