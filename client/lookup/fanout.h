// One round trip: asks about each path at every node that may hold it, all at once.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "client/lookup/block_locations.h"
#include "client/lookup/lease_set.h"
#include "client/lookup/router.h"
#include "common/keys/segment_key.h"

namespace kvtrie {

// See LookupRequest in cache.proto.
struct LookupOptions {
  v1::LookupRequest::Purpose purpose = v1::LookupRequest::PURPOSE_READ;
  std::chrono::milliseconds ttl{};
  std::optional<uint64_t> pin;
  const v1::Retention* retention = nullptr;  // It goes in the place of `pin`, which must be set too.
  std::optional<Digest> profile;
  bool arriving = false;
  std::chrono::milliseconds lease{};
  std::shared_ptr<LeaseSet> leases;  // Set if `lease` is.
  std::span<const float> log_probs;  // As in PutRequest, of the one prompt that is asked about.
  bool uncounted = false;

  [[nodiscard]] bool writes() const { return purpose == v1::LookupRequest::PURPOSE_WRITE; }
};

// Where a path lies in its prompt, which a node that gets only some of the paths could not tell.
struct PathOrigin {
  uint32_t cache_group = 0;  // The same for the paths of one cache group of one prompt, which must be consecutive.
  uint32_t tokens = 0;
  bool state = false;
  float log_probability = 0;  // Of the prompt up to the path's end, if the lookup's options has log_probs.
};

class LookupFanout {
 public:
  // One request to one node.
  struct NodeRequest {
    SharedNode node;
    std::vector<uint32_t> paths;
    bool desperate = false;  // The node is known to be silent, and is asked only for want of another.
    bool pending = true;
    Status failure;
    std::vector<BlockMatch> matches;  // One for each path, if the node has answered.
    bool has_profile = false;
  };

  // What one node says of one path.
  struct ReplicaResult {
    uint32_t node_request = 0;
    uint32_t slot = 0;
    bool owner = false;
    bool earlier_owner = false;  // It would be an owner if no member were joining, or had begun to drain.
  };

  // It learns the cluster first if need be, and asks again if the answers show that other nodes should be asked.
  // `origins` has one for each path, or none.
  static Task<LookupFanout> Take(Router& router, std::span<const BlockPath> paths, const LookupOptions& lookup_options,
                                 Deadline deadline, std::span<const PathOrigin> origins = {});

  // Learns the cluster from the seeds, unless it is known.
  static Task<Status> Greet(Router& router, Deadline deadline);

  [[nodiscard]] std::span<const ReplicaResult> ReplicaResultsOf(size_t path) const;
  [[nodiscard]] const NodeRequest& NodeRequestOf(const ReplicaResult& replica_result) const {
    return node_requests_[replica_result.node_request];
  }

  // Null if the node has not answered.
  [[nodiscard]] const BlockMatch* MatchOf(const ReplicaResult& replica_result) const;

  // For a path that belongs to no prompt at hand. Its error is that of any owner.
  [[nodiscard]] PlacementRange PlacementRangeAt(size_t index, const BlockPath& path) const;

  // Why no owner of the path has answered, if none has.
  [[nodiscard]] Status ErrorAt(size_t path) const;

  // The failure of any node that was asked.
  [[nodiscard]] Status AnyError() const;

 private:
  class Round;

  std::vector<NodeRequest> node_requests_;
  std::vector<ReplicaResult> replica_results_;
  std::vector<uint32_t> first_replica_result_;  // For each path and one more. Empty if the cluster is unknown.
  Status unasked_;                              // Why a path has no node request.
};

}  // namespace kvtrie
