// Where the tokens of a prompt lie in the cluster.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "client/lookup/node_link.h"
#include "common/keys/segment_key.h"

namespace kvtrie {

// A node that was asked about a leg.
struct Holder {
  SharedLink node;
  uint32_t end = 0;  // Of what it holds.
  bool owner = false;
  bool answered = false;
  bool has_profile = false;
  bool has_signpost = false;
};

struct Leg {
  TokenRange range;  // The tokens that this leg gives. They may be none.
  Link home{};
  std::vector<Holder> holders;
  uint32_t branches = 0;  // That go on from its last full link.
  bool split = false;     // The next leg goes on from its end.
  Status trouble;         // Set if no owner has answered.

  [[nodiscard]] BlockPath PathTo(const KeyChain& keys, uint32_t end) const {
    return BlockPath::Along(keys, {range.begin, end}, home);
  }

  [[nodiscard]] bool HeldBy(const Holder& holder) const {
    return holder.answered && holder.end >= range.end && (holder.has_signpost || !split);
  }

  [[nodiscard]] bool needs_repair() const {
    const auto lags = [this](const Holder& holder) { return holder.owner && holder.answered && !HeldBy(holder); };
    return range.size() > 0 && std::ranges::any_of(holders, lags);
  }
};

// One strand of one prompt.
struct Trail {
  std::vector<Leg> legs;  // In order. Each block has one or more, and a writer goes on in the last.
  uint32_t prefix = 0;    // The length of the longest stored one.
  Status trouble;         // Set if it ends there for want of an answer.
};

// Asks nodes to pass legs on to the replicas that lack them.
class Repairs {
 public:
  void Add(const SharedLink& source, const BlockPath& path);

  // Returns how many legs it named. If a request is lost, the next reader makes it again.
  size_t Send();

 private:
  std::map<SharedLink, v1::RepairRequest> requests_;
};

}  // namespace kvtrie
