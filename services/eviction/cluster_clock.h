#pragma once

#include <algorithm>
#include <utility>

#include "services/eviction/usage.h"

namespace kvtrie {

// Counts the requests of the whole cluster, of which a node sees only some. Nodes must agree on ages, though one has
// twice the weight of another, or holds the first block of every prompt.
class ClusterClock {
 public:
  [[nodiscard]] Tick now() const { return static_cast<Tick>(now_); }

  // The cluster's requests for each of this node's.
  [[nodiscard]] double pace() const { return pace_; }

  // This node's part of the requests between the last two merges.
  [[nodiscard]] double last_requests() const { return last_part_; }

  // For a request that has `part` of its tokens here.
  void Advance(double part) {
    now_ += pace_;
    part_ += part;
    ++seen_;
  }

  // With the sum of all nodes' last_requests().
  void Merge(double requests) {
    const double kept = kRequestsRemembered / (kRequestsRemembered + requests);
    all_ = all_ * kept + requests;
    own_ = own_ * kept + std::exchange(last_seen_, std::exchange(seen_, 0));
    last_part_ = std::exchange(part_, 0);
    pace_ = std::max((all_ + 1) / (own_ + 1), 1.0);
  }

 private:
  static constexpr double kRequestsRemembered = 1024;

  double now_ = 0;
  double pace_ = 1;
  double part_ = 0;  // These two since the last merge, and the next two before it.
  double seen_ = 0;
  double last_part_ = 0;
  double last_seen_ = 0;
  double all_ = 0;  // Fading counts of the cluster's requests, and of those that came here.
  double own_ = 0;
};

}  // namespace kvtrie
