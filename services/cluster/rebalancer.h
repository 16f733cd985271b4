// Brings what a node holds into line with the placement, in the background.
#pragma once

#include <atomic>
#include <map>
#include <thread>

#include "common/base/mutex.h"
#include "services/cluster/copier.h"

namespace kvtrie {

// After each change in the cluster it hands over its strays, the placement ranges that it no longer owns. When all
// nodes have done that, it removes them, and copies its own placement ranges to the other owners that lack them. Any
// thread may call.
class Rebalancer {
 public:
  Rebalancer(const NodeSettings& settings, CacheStore& store, MembershipView& membership_view, NodeMetrics& metrics);

  // Has these placement ranges copied to the owners that lack them. Past a bound, they wait for the next reader to ask
  // again.
  void Repair(std::span<const Catalog::PlacementRange> placements);

  // A writer with another view may have left a stray.
  void NoteStored(const Link& placement_key);

  // For a node that has taken its last write. A writer may have left out an owner that has only just come back, and
  // would ask for the repair too late.
  void CopyOnceMore(Deadline deadline);

 private:
  // A pass over all placement ranges, which is repeated until it succeeds.
  struct Chore {
    bool due = false;
    Deadline not_before;
    int failures = 0;  // In a row.
  };

  void Run(const std::stop_token& stop, uint64_t bytes_per_second);
  void Step(const MembershipView::ClusterState& cluster_state, Copier& copier);
  void HandOver(const MembershipView::ClusterState& cluster_state, Copier& copier);
  Result<std::vector<EntryId>> Pass(const MembershipView::ClusterState& cluster_state, Copier& copier, bool strays);
  void ServeRepairs(const MembershipView::ClusterState& cluster_state, Copier& copier);
  void Conclude(Chore& chore, const Status& status);

  CacheStore* store_;
  MembershipView* membership_view_;
  NodeMetrics* metrics_;
  std::atomic<bool> new_strays_ = false;
  std::atomic<bool> spare_strays_ = false;  // An owner was sent them too.
  std::atomic<bool> once_more_ = false;

  Mutex mutex_;
  std::map<EntryId, Link> repairs_;  // Under the mutex.

  // The thread's own.
  uint64_t epoch_ = 0;
  Chore hand_over_;
  Chore replicate_;
  std::vector<EntryId> handed_over_;
  Deadline remove_at_;
  Deadline next_sweep_;
  Deadline waited_for_others_at_;
  Deadline quiet_until_;
  std::jthread thread_;
};

}  // namespace kvtrie
