// Copies placement ranges to the owners that lack them.
#pragma once

#include <functional>
#include <span>
#include <stop_token>

#include "common/transport/blocking_put.h"
#include "services/cluster/membership_view.h"

namespace kvtrie {

// One thread calls it.
class Copier {
 public:
  // Whether to leave a placement range to a better owner that has it too, so that it is not sent twice.
  enum class Duty : uint8_t { kAlways, kUnlessAnotherWill };

  // Whether to give up on a segment or a pin that an owner has no room for.
  enum class Refusals : uint8_t { kFail, kAreFinal };

  Copier(CacheStore& store, MembershipView& membership_view, NodeMetrics& metrics, uint64_t bytes_per_second,
         std::stop_token stop)
      : store_(&store),
        membership_view_(&membership_view),
        metrics_(&metrics),
        bytes_per_second_(bytes_per_second),
        stop_(std::move(stop)) {}

  // Returns the segments that it saw to, parents first. It serves every owner that it can before it fails, and gives
  // up once the placement is no longer that of `cluster_state`, in which this node must be a member.
  Result<std::vector<EntryId>> Copy(const MembershipView::ClusterState& cluster_state,
                                    std::span<const Catalog::PlacementRange> placements, Duty duty,
                                    Refusals refusals = Refusals::kFail);

  // Whether the node is stopping, or the placement is another by now.
  [[nodiscard]] bool Outdated(const MembershipView::ClusterState& cluster_state) const;

 private:
  using Segments = std::span<const StoredEntry* const>;

  struct NodeRequest {
    const MembershipView::ClusterState* cluster_state = nullptr;
    std::shared_ptr<Channel> target;
    uint64_t drops = 0;
  };

  // A final refusal is counted, and is no failure.
  Status UnlessFinal(const Status& status, Refusals refusals, size_t segments);

  Status Send(const NodeRequest& node_request, std::vector<const StoredEntry*> segments, Refusals refusals);
  Status SendProfiles(Channel& target, std::vector<const StoredEntry*>& segments);
  Status CopyPins(const NodeRequest& node_request, Segments segments, Refusals refusals);

  // Returns how many it is done with. It stops after one that this node has lost meanwhile.
  Result<size_t> SendStream(const NodeRequest& node_request, Segments segments);
  Result<bool> SendSegment(BlockingPut& stream, const StoredEntry& segment, uint32_t ordinal, uint64_t drops);

  // Waits until the bytes that went before leave room for these.
  Result<SharedBlob> ReadInTurn(const StoredEntry& entry, const StoredBlob& blob);

  CacheStore* store_;
  MembershipView* membership_view_;
  NodeMetrics* metrics_;
  const uint64_t bytes_per_second_;
  const std::stop_token stop_;
  Deadline next_turn_;
  Deadline quiet_until_;
};

}  // namespace kvtrie
