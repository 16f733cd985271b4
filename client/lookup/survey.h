// One round trip: asks about each path at every node that may hold it, all at once.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "client/lookup/lease_set.h"
#include "client/lookup/router.h"
#include "common/keys/segment_key.h"

namespace kvtrie {

// See LookupRequest in cache.proto.
struct Question {
  v1::LookupRequest::Purpose purpose = v1::LookupRequest::PURPOSE_READ;
  std::chrono::milliseconds ttl{};
  std::optional<uint64_t> pin;
  std::optional<Digest> profile;
  bool arriving = false;
  std::chrono::milliseconds lease{};
  std::shared_ptr<LeaseSet> leases;  // Set if `lease` is.
  std::span<const float> log_probs;  // As in PutRequest, of the one prompt that is asked about.

  [[nodiscard]] bool writes() const { return purpose == v1::LookupRequest::PURPOSE_WRITE; }

  // A reader can do without a replica that is late. What changes the replicas must reach them all.
  [[nodiscard]] bool needs_all() const { return writes() || pin.has_value(); }
};

// Where a path lies in its prompt, which a node that gets only some of the paths could not tell.
struct PathOrigin {
  uint32_t strand = 0;  // The same for the paths of one strand of one prompt, which must be consecutive.
  uint32_t tokens = 0;
  bool state = false;
  float log_probability = 0;  // Of the prompt up to the path's end, if the question has log_probs.
};

class Survey {
 public:
  // One request to one node.
  struct Errand {
    SharedLink node;
    std::vector<uint32_t> paths;
    bool desperate = false;  // The node is known to be silent, and is asked only for want of another.
    bool pending = true;
    Status failure;
    std::vector<BlockMatch> matches;  // One for each path, if the node has answered.
    bool has_profile = false;
  };

  // What one node says of one path.
  struct Sighting {
    uint32_t errand = 0;
    uint32_t slot = 0;
    bool owner = false;
  };

  // It learns the cluster first if need be, and asks again if the answers show that the owners have changed.
  // `origins` has one for each path, or none.
  static Survey Take(Router& router, std::span<const BlockPath> paths, const Question& question, Deadline deadline,
                     std::span<const PathOrigin> origins = {});

  // Learns the cluster from the seeds, unless it is known.
  static Status Greet(Router& router, Deadline deadline);

  [[nodiscard]] std::span<const Sighting> SightingsOf(size_t path) const;
  [[nodiscard]] const Errand& ErrandOf(const Sighting& sighting) const { return errands_[sighting.errand]; }

  // Null if the node has not answered.
  [[nodiscard]] const BlockMatch* MatchOf(const Sighting& sighting) const;

  // Why no owner of the path has answered, if none has.
  [[nodiscard]] Status TroubleAt(size_t path) const;

  // The failure of any node that was asked.
  [[nodiscard]] Status AnyTrouble() const;

 private:
  class Round;

  std::vector<Errand> errands_;
  std::vector<Sighting> sightings_;
  std::vector<uint32_t> first_sighting_;  // For each path and one more. Empty if the cluster is unknown.
  Status unasked_;                        // Why a path has no errand.
};

}  // namespace kvtrie
