#include "common/cluster/view.h"

#include <map>
#include <tuple>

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
    AppendField(rest, FingerprintOf(Concat(member.name, ' ', member.address, member.draining, member.unsettled,
                                           member.joining ? "joining" : "")));
  }
  // The names of zones and hosts do not count, so a node that comes back on another host of its own moves nothing.
  FindDomains();
  for (uint32_t index = 0; index < domains_.size(); ++index) {
    const auto [zone, host] = domains_[index];
    if (members_[index].draining || (zone == index && host == index)) continue;
    AppendField(placed, std::array{seats_[index].seed, seats_[zone].seed, seats_[host].seed});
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

View::Ranking View::OwnersByCost(const Link& placement_key) const {
  Ranking owners;
  AppendCheapest(placement_key, replicas_, [this](uint32_t index) { return !members_[index].draining; }, owners);
  return owners;
}

// A draining member stands for no domain that has others, so its leaving changes no fingerprint.
void View::FindDomains() {
  const auto owner = std::ranges::find(members_, false, &Member::draining);
  const bool one_zone = std::ranges::all_of(
      members_, [&](const Member& member) { return member.draining || member.zone == owner->zone; });
  std::map<std::string_view, uint32_t> zones;
  std::map<std::pair<std::string_view, std::string_view>, uint32_t> hosts;
  bool any_shared = false;
  domains_.resize(members_.size());
  for (const bool draining : {false, true}) {
    for (uint32_t index = 0; index < members_.size(); ++index) {
      const Member& member = members_[index];
      if (member.draining != draining) continue;
      Domains& domains = domains_[index] = {index, index};
      if (!member.zone.empty() && (draining || !one_zone))
        domains.zone = zones.try_emplace(member.zone, index).first->second;
      if (!member.host.empty()) domains.host = hosts.try_emplace({member.zone, member.host}, index).first->second;
      any_shared = any_shared || domains.zone != index || domains.host != index;
    }
  }
  if (!any_shared) domains_.clear();
}

void View::AppendSpread(const Link& placement_key, uint32_t count, const std::function<bool(uint32_t)>& eligible,
                        Ranking& out) const {
  struct Candidate {
    uint32_t on_host = 0;  // Of those that have been chosen.
    uint32_t in_zone = 0;
    double cost = 0;
    uint32_t index = 0;
  };
  const auto order = [](const Candidate& one) { return std::tie(one.on_host, one.in_zone, one.cost, one.index); };
  const uint64_t key = LinkHash()(placement_key);
  std::vector<Candidate> left;
  left.reserve(seats_.size());
  for (uint32_t index = 0; index < seats_.size(); ++index) {
    if (eligible(index)) left.push_back({.cost = Cost(Draw(key, seats_[index].seed), seats_[index]), .index = index});
  }
  for (count = std::min(count, kMaxReplicas + 1); count > 0 && !left.empty(); --count) {
    const auto best = std::ranges::min_element(left, {}, order);
    const Domains taken = domains_[out.emplace_back(best->index)];
    left.erase(best);
    for (Candidate& other : left) {
      if (domains_[other.index].host == taken.host) ++other.on_host;
      if (domains_[other.index].zone == taken.zone) ++other.in_zone;
    }
  }
}

}  // namespace kvtrie
