#include "common/cluster/view.h"

#include "common/frame/checksum.h"

namespace kvtrie {

View::View(std::string cluster, std::vector<Member> members, uint32_t replicas)
    : cluster_(std::move(cluster)), members_(std::move(members)), replicas_(replicas) {
  std::ranges::sort(members_, {}, &Member::name);
  Bytes placed;
  AppendField(placed, replicas_);
  Bytes rest;
  AppendField(rest, FingerprintOf(cluster_));
  seats_.reserve(members_.size());
  for (const Member& member : members_) {
    seats_.push_back({FingerprintOf(member.name), 1 / member.weight});
    equal_weights_ = equal_weights_ && member.weight == members_.front().weight;
    if (!member.draining) AppendField(placed, seats_.back());
    AppendField(rest, FingerprintOf(Concat(member.name, ' ', member.address, member.draining, member.unsettled)));
  }
  placement_ = FingerprintOf(AsText(placed));
  AppendField(rest, placement_);
  fingerprint_ = FingerprintOf(AsText(rest));
}

View::Ranking View::Owners(const Link& placement_key) const {
  Ranking owners;
  AppendBest(placement_key, replicas_, [this](uint32_t index) { return !members_[index].draining; }, owners);
  return owners;
}

}  // namespace kvtrie
