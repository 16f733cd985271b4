// Brings what a node holds into line with the placement, in the background.
#pragma once

#include <atomic>
#include <map>
#include <thread>

#include "services/cluster/copier.h"

namespace kvtrie {

// After each change in the cluster it hands over its strays, the legs that it no longer owns. When all nodes have done
// that, it removes them, and copies its own legs to the other owners that lack them. Any thread may call.
class Rebalancer {
 public:
  Rebalancer(const NodeSettings& settings, CacheStore& store, Roster& roster, NodeMetrics& metrics);

  // Has these legs copied to the owners that lack them. Past a bound, they wait for the next reader to ask again.
  void Repair(std::span<const Catalog::Leg> legs);

  // A writer with another view may have left a stray.
  void NoteStored(const Link& home);

 private:
  // A pass over all legs, which is repeated until it succeeds.
  struct Chore {
    bool due = false;
    Deadline not_before;
    int failures = 0;  // In a row.
  };

  void Run(const std::stop_token& stop, uint64_t bytes_per_second);
  void Step(const Roster::Standing& standing, Copier& copier);
  void HandOver(const Roster::Standing& standing, Copier& copier);
  Result<std::vector<EntryId>> Pass(const Roster::Standing& standing, Copier& copier, bool strays);
  void ServeRepairs(const Roster::Standing& standing, Copier& copier);
  void Conclude(Chore& chore, const Status& status);

  CacheStore* store_;
  Roster* roster_;
  NodeMetrics* metrics_;
  std::atomic<bool> new_strays_ = false;

  std::mutex mutex_;
  std::map<EntryId, Link> repairs_;  // Under the mutex.

  // The thread's own.
  uint64_t epoch_ = 0;
  Chore hand_over_;
  Chore replicate_;
  std::vector<EntryId> handed_over_;
  Deadline remove_at_;
  Deadline waited_for_others_at_;
  Deadline quiet_until_;
  std::jthread thread_;
};

}  // namespace kvtrie
