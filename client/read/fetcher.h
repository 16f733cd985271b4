// Brings the frames of some placement ranges from their replicas: spread over them, hedged, and with failover.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "client/core/context.h"
#include "client/lookup/block_locations.h"
#include "client/types/requests.h"

namespace kvtrie {

// What the nodes may send one fetch ahead of its unpackers. That of a hand-off mostly waits, and gets less.
constexpr uint32_t FetchWindowBytes(bool arriving) { return (arriving ? 4 : 16) * kMiB; }

// Makes use of what one node sends. Two unpackers never work on the same path at once.
class Unpacker {
 public:
  // A failure that lies with one segment, and says nothing of the node's others.
  struct Fault {
    uint32_t path = 0;
    uint64_t segment_id = 0;
    Status status;
    bool undecodable = false;  // Its frame was whole and in its place.
  };

  struct Unpacked {
    std::vector<uint32_t> ends;  // For each path, the token up to which it is loaded.
    std::optional<Fault> fault;
    // For each path, the token from which rows may be half overwritten. Empty if it writes only what is whole.
    std::vector<uint32_t> spoiled;
  };

  Unpacker() = default;
  Unpacker(const Unpacker&) = delete;
  Unpacker& operator=(const Unpacker&) = delete;
  virtual ~Unpacker() = default;

  // Whether the frame's path has now arrived whole. Any failure is also the fault that Finish gives.
  virtual Task<Result<bool>> Accept(FetchedFrame& frame) = 0;

  // `sent_all` if the node ended the fetch in good order, so that what is unfinished is damaged.
  virtual Task<Unpacked> Finish(bool sent_all) = 0;
};

struct FetchJob {
  std::vector<BlockPath> paths;                   // In the order of their tokens. There is at least one.
  std::vector<const PlacementRange*> placements;  // One for each path.
  std::vector<Part> shard;                        // As in FetchRequest.
  size_t streams = 1;                             // How many fetches at once it is worth. Each node has one at least.
  bool arriving = false;
  Transport::Staging staging;
  std::stop_token stop;  // For a caller that no longer wants the outcome.
  std::function<std::unique_ptr<Unpacker>(std::vector<const BlockPath*>, NodeClient&, std::stop_token)> make_unpacker;
};

// Has the node check the segment. If the report is lost, the next reader makes it again.
Task<> ReportDamage(Channel& node, uint64_t segment_id, bool undecodable, Deadline deadline);

// The outcome's tokens are the end of what was loaded without a gap, and its reason is set only by trouble.
Task<Outcome> Fetch(const PipelineContext& context, const FetchJob& job, Deadline deadline);

}  // namespace kvtrie
