#pragma once

#include <absl/container/btree_set.h>
#include <absl/container/node_hash_map.h>

#include <vector>

#include "common/base/sharded_map.h"
#include "services/eviction/history.h"
#include "services/eviction/lru_shadow.h"
#include "services/eviction/policy.h"
#include "services/eviction/reuse_model.h"
#include "services/eviction/turn.h"

namespace kvtrie {

// Evicts the leaf that promises the fewest hit tokens for each byte and tick. Only leaves go, so no entry is worth
// more than its parent. While LRU would have done better, it evicts as LRU does. docs/eviction.md has the method.
class ReusePolicy final : public EvictionPolicy {
 public:
  // `learning_bytes` bounds all of its memory but that for each stored entry.
  explicit ReusePolicy(uint64_t learning_bytes);

  void Add(const Newcomer& newcomer) override;
  void Observe(const Visit& visit) override;
  void Touch(std::span<const EntryId> path) override { KeepFor(path, 1); }
  void Shelter(std::span<const EntryId> path) override { KeepFor(path, shadow_.Lifetime(now_)); }
  void PassOver(EntryId victim) override;
  void Remove(EntryId id) override;
  EntryId Victim(EntryId spared) override;
  [[nodiscard]] bool Doubts(SegmentName name) const override;
  [[nodiscard]] PolicyState standing() const override { return shadow_.standing(); }

 private:
  struct Entry {
    EntryId id = kNoEntry;
    EntryId parent = kNoEntry;
    SegmentName name = 0;
    uint64_t order = 0;  // Of its last use, among all entries.
    Tick sheltered_until = 0;
    Usage usage;
    uint32_t children = 0;
    uint32_t depth = 0;      // Above its parent's, which rules out a cycle.
    uint32_t appraised = 0;  // The low bits of the tick.
    float worth = -1;        // Negative unless it is in by_worth_.
  };

  [[nodiscard]] Entry* Find(EntryId id) { return entries_.Find(id); }
  History::Memory& Recall(SegmentName name);

  void Score(const Visit& visit, std::span<Usage* const> known);
  void Record(const Visit& visit, const Turn& turn, std::span<Entry* const> stored);
  [[nodiscard]] Tick ShelterAfter(const Visit& visit, const Entry& entry, bool continued) const;
  void RecordState(SegmentName name, const Entry* follows, const Usage& rows);
  void Learn(const Turn& turn, size_t stop, SegmentName name, Usage& usage);
  void KeepFor(std::span<const EntryId> path, Tick shelter);
  void Use(Entry& entry, Tick sheltered_until);
  void Adopt(Entry& child, Entry* parent);

  // A leaf is listed by its order, and by its worth or else its shelter. None of those may change meanwhile.
  void List(Entry& entry);
  void Unlist(Entry& entry);
  void Appraise(Entry& leaf);
  void Review(int leaves);
  [[nodiscard]] float WorthOf(const Usage& usage) const;

  // The longest unused leaf goes, unless another has less than this share of its worth.
  [[nodiscard]] float Margin() const;

  ReuseModel model_;
  History history_;
  LruShadow shadow_;
  ShardedMap<absl::node_hash_map<EntryId, Entry>> entries_;

  absl::btree_set<std::pair<uint64_t, EntryId>> by_order_;
  absl::btree_set<std::pair<float, EntryId>> by_worth_;
  absl::btree_set<std::pair<Tick, EntryId>> by_shelter_;

  Tick now_ = 0;
  uint64_t uses_ = 0;
  uint64_t reviewed_ = 0;  // The order of the last leaf whose worth was brought up to date.
  uint64_t bytes_ = 0;
  uint64_t tokens_ = 0;
  double share_ = 1;  // Of a prompt's blocks, that lie on this node.
  float bar_ = 0;     // The worth of the latest victims.
};

}  // namespace kvtrie
