#include "services/cluster/peer_table.h"

#include <spdlog/spdlog.h>

#include "common/rpc/wire.h"

namespace kvtrie {

bool SamePresence(const v1::Presence& one, const v1::Presence& other) {
  return one.instance() == other.instance() && one.settled_for() == other.settled_for() &&
         std::ranges::equal(one.filled(), other.filled()) &&
         one.member().SerializeAsString() == other.member().SerializeAsString();
}

void PeerTable::SetListed(const std::vector<Address>& addresses) {
  for (auto& [address, peer] : peers_) peer.listed = false;
  for (const Address& address : addresses) {
    if (Peer* peer = Meet(address.ToString())) peer->listed = true;
  }
}

Peer* PeerTable::Meet(const std::string& address) {
  if (const auto known = peers_.find(address); known != peers_.end()) return &known->second;
  const Result<Address> parsed = ParseAddress(address);
  if (!parsed.ok() || peers_.size() >= 2 * kMaxNodes) return nullptr;  // A node may be here under two names.
  return &(peers_[address] = {.channel = NewChannel(*parsed)});
}

void PeerTable::Answered(const std::string& address, v1::Presence presence) {
  Peer& peer = peers_.at(address);
  if (!peer.presence) spdlog::info("{} is a member", address);
  if (!peer.presence || peer.failures > 0 || peer.presence->instance() != presence.instance()) ++returns_;
  changed_ = changed_ || !peer.presence || peer.failures > 0 || !SamePresence(*peer.presence, presence);
  presence.clear_tombstones();
  presence.clear_publications();
  presence.clear_addresses();
  peer.presence = std::move(presence);
  peer.failures = 0;
  peer.error.clear();
}

void PeerTable::Failed(const std::string& address, const Status& status, Clock::duration waited) {
  Peer& peer = peers_.at(address);
  if (peer.failures++ == 0) peer.failing_since = Clock::now() - waited;
  const bool refused =
      status.code() == Code::kIncompatible || status.code() == Code::kUnauthenticated || status.code() == Code::kDenied;
  if (refused && peer.error != status.message()) spdlog::error("not joining {}", Printable(status.message()));
  peer.error = status.message();
  changed_ = changed_ || peer.failures == 1;

  // One failure says little, since it may be this node that was frozen.
  const bool lost = peer.failures > 1 && Passed(peer.failing_since + member_timeout_);
  if (peer.presence &&
      (lost || refused || (peer.presence->member().draining() && status.code() == Code::kUnavailable))) {
    spdlog::warn("{} is no longer a member: {}", address, Printable(status.message()));
    peer.presence.reset();
    changed_ = true;
  }
  if (lost && !peer.listed) peers_.erase(address);
}

bool PeerTable::AllTried() const {
  return std::ranges::all_of(peers_, [](const auto& entry) {
    const Peer& peer = entry.second;
    return peer.presence || peer.error.empty() || peer.failures > 0;
  });
}

std::vector<uint64_t> PeerTable::Joiners() const {
  std::vector<uint64_t> instances;
  for (const auto& [address, peer] : peers_) {
    if (peer.presence && peer.presence->member().joining() && peer.failures == 0)
      instances.push_back(peer.presence->instance());
  }
  return instances;
}

bool PeerTable::AnyJoined() const {
  return std::ranges::any_of(peers_, [](const auto& entry) {
    const std::optional<v1::Presence>& presence = entry.second.presence;
    return presence && !presence->member().joining();
  });
}

bool PeerTable::AllHaveFilled(uint64_t instance) const {
  return std::ranges::all_of(peers_, [instance](const auto& entry) {
    const std::optional<v1::Presence>& presence = entry.second.presence;
    return !presence || presence->placement() == 0 || std::ranges::count(presence->filled(), instance) > 0;
  });
}

View PeerTable::ViewWith(const v1::Presence& own) {
  // Of two with one name, one is the earlier run of a node that has moved. Every node must choose the same.
  std::map<std::string, std::pair<const v1::Presence*, bool>> by_name;
  const auto consider = [&by_name](const v1::Presence& presence, bool failing) {
    auto& [chosen, chosen_failing] = by_name[presence.member().name()];
    if (chosen != nullptr && chosen->instance() != presence.instance() && !failing && !chosen_failing) {
      spdlog::error("{} and {} have the same --name", chosen->member().address(), presence.member().address());
    }
    if (chosen == nullptr ||
        std::tie(failing, presence.member().address()) < std::tie(chosen_failing, chosen->member().address())) {
      chosen = &presence;
      chosen_failing = failing;
    }
  };
  if (!own.member().address().empty()) consider(own, false);
  for (const auto& [address, peer] : peers_) {
    if (peer.presence) consider(*peer.presence, peer.failures > 0);
  }
  if (by_name.empty()) consider(own, false);
  while (by_name.size() > kMaxNodes) by_name.erase(std::prev(by_name.end()));

  // While --replicas is being changed node by node, all must still agree.
  uint32_t replicas = kMaxReplicas;
  std::vector<Member> members;
  members.reserve(by_name.size());
  for (const auto& [name, chosen] : by_name) {
    members.push_back(*FromWire(chosen.first->member()));
    replicas = std::clamp(chosen.first->replicas(), 1U, replicas);
  }
  // They must also agree while some node is of a release that knows no zones.
  if (std::ranges::any_of(by_name, [](const auto& entry) { return entry.second.first->placement() == 0; })) {
    for (Member& member : members) member.zone = member.host = "";
  }
  const uint64_t placement = View(own.greeting().cluster(), members, replicas).placement();
  for (Member& member : members) {
    member.unsettled = members.size() > 1 && by_name.at(member.name).first->settled_for() != placement;
  }
  return {own.greeting().cluster(), std::move(members), replicas};
}

}  // namespace kvtrie
