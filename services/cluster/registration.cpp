#include "services/cluster/registration.h"

#include <algorithm>
#include <set>

#include "common/cluster/view.h"

namespace kvtrie {
namespace {

Status Blaming(std::string_view flag, const Status& status) {
  return status.ok() ? status : Invalid(flag, ": ", status.message());
}

bool IsWildcard(const Address& address) { return address.host == "0.0.0.0" || address.host == "[::]"; }

bool Lists(const std::vector<Address>& addresses, const Address& wanted) {
  return std::ranges::find(addresses, wanted.ToString(), &Address::ToString) != addresses.end();
}

Status CheckName(std::string_view flag, const std::string& name) {
  constexpr size_t kLongest = 253;
  const auto plain = [](char letter) { return letter > ' ' && letter < '\x7F'; };
  if (!name.empty() && name.size() <= kLongest && std::ranges::all_of(name, plain)) return {};
  return Invalid(flag, " takes 1 to ", kLongest, " ASCII letters, digits and signs, with no spaces");
}

Status CheckPeers(const NodeSettings& settings, const Address& own) {
  const Result<std::vector<Address>> peers = ParseAddresses(settings.peers);
  KVTRIE_RETURN_IF_ERROR(Blaming("--peers", peers.status()));
  if (peers->size() > kMaxNodes) return Invalid("--peers is past the limit of ", kMaxNodes, " nodes");
  std::set<std::string> seen;
  for (const Address& peer : *peers) {
    if (peer.port == 0 || IsWildcard(peer)) return Invalid("--peers: nobody can reach ", peer.ToString());
    if (!seen.insert(peer.ToString()).second) return Invalid("--peers lists ", peer.ToString(), " twice");
  }
  if (settings.replicas > peers->size()) {
    return Invalid("--replicas ", settings.replicas.value_or(0), " is more than the ", peers->size(),
                   " nodes of --peers");
  }
  // Without --advertise, any name of this host will do, and only a probe can tell which those are.
  const bool listed =
      settings.advertise.empty() ? std::ranges::count(*peers, own.port, &Address::port) > 0 : Lists(*peers, own);
  return listed ? Status() : Invalid("--peers must list every node, and lacks this one, ", own.ToString());
}

}  // namespace

Status CheckClusterSettings(const NodeSettings& settings) {
  const uint32_t replicas = settings.replicas.value_or(1);
  if (replicas == 0 || replicas > kMaxReplicas) return Invalid("--replicas is from 1 to ", kMaxReplicas);
  // Other servers take the address to listen on by this flag.
  if (!settings.host.empty() && (settings.alone() || settings.host == "0.0.0.0" || settings.host == "::")) {
    return Invalid("--host names a node's machine, to keep a cluster's replicas apart: --listen sets the address");
  }
  if (settings.alone()) {
    if (replicas == 1) return {};
    return Invalid("--replicas ", replicas,
                   " is more than this one node: name the others with --peers, --peers-dns or --etcd");
  }
  if (std::ranges::count(std::array{settings.peers, settings.peers_dns, settings.etcd}, "") < 2) {
    return Invalid("choose one of --peers, --peers-dns and --etcd");
  }
  KVTRIE_RETURN_IF_ERROR(CheckName("--cluster", settings.cluster));
  if (!settings.name.empty()) KVTRIE_RETURN_IF_ERROR(CheckName("--name", settings.name));
  if (!settings.zone.empty()) KVTRIE_RETURN_IF_ERROR(CheckName("--zone", settings.zone));
  if (!settings.host.empty()) KVTRIE_RETURN_IF_ERROR(CheckName("--host", settings.host));
  const double weight = settings.weight.value_or(1);
  if (!std::isnormal(weight) || weight < 0) return Invalid("--weight must be positive");
  if (settings.member_timeout < std::chrono::milliseconds(100))
    return Invalid("--member-timeout must be at least 100ms");
  if (settings.move_bytes_per_second == 0) return Invalid("--move-rate must be positive");

  const bool advertises = !settings.advertise.empty();
  const Result<Address> own = ParseAddress(advertises ? settings.advertise : settings.listen);
  KVTRIE_RETURN_IF_ERROR(Blaming(advertises ? "--advertise" : "--listen", own.status()));
  if (advertises && (own->port == 0 || IsWildcard(*own)))
    return Invalid("--advertise: nobody can reach ", settings.advertise);
  if (!settings.peers.empty()) return CheckPeers(settings, *own);
  if (!settings.peers_dns.empty()) return Blaming("--peers-dns", ParseAddress(settings.peers_dns).status());
  if (IsWildcard(*own)) return Invalid("--etcd needs --advertise, since nobody can reach ", own->ToString());
  return Blaming("--etcd", ParseAddresses(settings.etcd).status());
}

Registration Register(const NodeSettings& settings, uint16_t port) {
  const bool advertises = !settings.advertise.empty();
  const Address own =
      advertises ? *ParseAddress(settings.advertise) : Address{ParseAddress(settings.listen)->host, port};
  if (!settings.peers.empty()) {
    const std::vector<Address> peers = *ParseAddresses(settings.peers);
    return {MakeStaticMembership(peers), Lists(peers, own) ? own.ToString() : ""};
  }
  if (!settings.peers_dns.empty()) {
    return {MakeDnsMembership(*ParseAddress(settings.peers_dns)), advertises ? own.ToString() : ""};
  }
  return {MakeEtcdMembership({*ParseAddresses(settings.etcd), settings.cluster, own, settings.member_timeout}),
          own.ToString()};
}

}  // namespace kvtrie
