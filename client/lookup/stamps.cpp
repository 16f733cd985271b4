#include "client/lookup/stamps.h"

#include <map>

#include "common/rpc/wire.h"

namespace kvtrie {

void Stamps::Add(const SharedNode& node, std::span<const uint32_t> cache_groups, const v1::LookupResponse& answer) {
  for (const v1::Stamp& stamp : answer.stamps()) {
    if (stamp.strand() < cache_groups.size())
      proposals_.push_back({node, cache_groups[stamp.strand()], FromWire(stamp)});
  }
}

void Stamps::Send() const {
  std::map<uint32_t, Stamp> merged;
  for (const Proposal& proposal : proposals_) merged[proposal.cache_group].Merge(proposal.proposed.stamp);
  std::map<SharedNode, v1::RestampRequest> requests;
  for (const auto& [node, cache_group, proposed] : proposals_) {
    if (proposed.IsChangedBy(merged[cache_group]))
      ToWire({merged[cache_group], proposed.visit}, *requests[node].add_stamps());
  }
  for (const auto& [node, request] : requests) node->Tell<v1::RestampResponse>(request);
}

}  // namespace kvtrie
