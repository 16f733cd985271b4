// Where the tokens of a prompt lie in the cluster.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "client/lookup/node_client.h"
#include "common/keys/segment_key.h"

namespace kvtrie {

// A node that was asked about a placement range.
struct Replica {
  SharedNode node;
  uint32_t end = 0;  // Of what it holds.
  bool owner = false;
  bool answered = false;
  bool has_profile = false;
  bool has_split_marker = false;
};

struct PlacementRange {
  TokenRange range;  // The tokens that this placement range gives. They may be none.
  Link placement_key{};
  std::vector<Replica> replicas;
  uint32_t branches = 0;  // That go on from its last full link.
  bool split = false;     // The next placement range goes on from its end.
  Status error;           // Set if no owner has answered.

  [[nodiscard]] BlockPath PathTo(const KeyChain& keys, uint32_t end) const {
    return BlockPath::Along(keys, {range.begin, end}, placement_key);
  }

  [[nodiscard]] bool HeldBy(const Replica& replica) const {
    return replica.answered && replica.end >= range.end && (replica.has_split_marker || !split);
  }

  [[nodiscard]] bool needs_repair() const {
    const auto lags = [this](const Replica& replica) { return replica.owner && replica.answered && !HeldBy(replica); };
    return range.size() > 0 && std::ranges::any_of(replicas, lags);
  }
};

// One cache group of one prompt.
struct BlockLocations {
  std::vector<PlacementRange> placements;  // In order. Each block has one or more, and a writer goes on in the last.
  uint32_t prefix = 0;                     // The length of the longest stored one.
  Status error;                            // Set if it ends there for want of an answer.
};

// Asks nodes to pass placement ranges on to the replicas that lack them.
class Repairs {
 public:
  void Add(const SharedNode& source, const BlockPath& path);

  // From any replica that has all of it.
  void AddFromHolder(const PlacementRange& placement, const BlockPath& path);

  // Returns how many placement ranges it named. If a request is lost, the next reader makes it again.
  size_t Send();

 private:
  std::map<SharedNode, v1::RepairRequest> requests_;
};

}  // namespace kvtrie
