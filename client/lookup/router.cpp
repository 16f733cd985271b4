#include "client/lookup/router.h"

#include <map>
#include <utility>

#include "common/cluster/greeting.h"
#include "common/rpc/keyring.h"
#include "common/rpc/wire.h"

namespace kvtrie {

Result<std::unique_ptr<Router>> Router::Make(std::string_view seeds, const Credentials& credentials,
                                             TransportMaker make_transport, Clock::duration lookup_timeout) {
  const Result<std::vector<Address>> addresses = ParseAddresses(seeds);
  KVTRIE_RETURN_IF_ERROR(addresses.status());
  std::unique_ptr<Router> router(new Router(std::move(make_transport), lookup_timeout));
  const Result<std::shared_ptr<Keyring>> keyring = Keyring::Open(credentials);
  KVTRIE_RETURN_IF_ERROR(keyring.status());
  router->keyring_ = *keyring;
  for (const Address& address : *addresses) {
    Result<SharedNode> link = router->NewNode(address);
    KVTRIE_RETURN_IF_ERROR(link.status());
    router->seeds_.push_back(*std::move(link));
  }
  const MutexLock lock(router->mutex_);
  router->topology_ = std::make_shared<const Topology>(Topology{{}, router->seeds_});
  return router;
}

std::shared_ptr<const Topology> Router::topology() {
  const MutexLock lock(mutex_);
  return topology_;
}

void Router::Adopt(View view, const SharedNode& source) {
  std::shared_ptr<const Topology> replaced;  // Outlives the lock, since closing a link takes time.
  const MutexLock lock(mutex_);
  if (view.fingerprint() == topology_->view.fingerprint() && view.members().size() > 1) return;
  std::map<std::string, SharedNode> known = {{"", source}};
  for (const SharedNode& link : topology_->links) known.emplace(link->address(), link);
  for (const SharedNode& link : seeds_) known.emplace(link->address(), link);

  Topology next = {std::move(view)};
  for (const Member& member : next.view.members()) {
    const auto found = known.find(member.address);
    Result<SharedNode> link = found != known.end() ? found->second : NewNode(*ParseAddress(member.address));
    if (!link.ok()) return;
    next.links.push_back(*std::move(link));
  }
  replaced = std::exchange(topology_, std::make_shared<const Topology>(std::move(next)));
}

std::shared_ptr<Signal> Router::Refresh() {
  constexpr size_t kMembersAtOnce = 3;
  std::vector<SharedNode> asked = seeds_;
  v1::LookupRequest request;
  {
    const MutexLock lock(mutex_);
    if (!Passed(next_refresh_)) return nullptr;
    next_refresh_ = After(std::chrono::milliseconds(200));
    const std::vector<SharedNode>& members = topology_->links;
    for (size_t count = 0; count < std::min(kMembersAtOnce, members.size()); ++count) {
      asked.push_back(members[next_member_++ % members.size()]);
    }
    *request.mutable_greeting() = GreetingFor(topology_->view.cluster());
    request.set_view(topology_->view.fingerprint());
  }
  request.set_purpose(v1::LookupRequest::PURPOSE_PEEK);
  auto done = std::make_shared<Signal>();
  const std::shared_ptr<Signal> under_way(done.get(), [done](Signal* signal) { signal->Notify(); });
  for (const SharedNode& link : asked) {
    const std::shared_ptr<Signal> awaited = link->health() == NodeClient::Health::kSilent ? nullptr : under_way;
    link->Lookup(request, [this, link, awaited](const Result<v1::LookupResponse>& answer) {
      if (!answer.ok() || !answer->has_view()) return;
      if (Result<View> view = FromWire(answer->view()); view.ok()) Adopt(*std::move(view), link);
      if (awaited) awaited->Notify();
    });
  }
  return done;
}

Result<SharedNode> Router::NewNode(Address address) const {
  auto channel = std::make_shared<Channel>(std::move(address), *loop_, keyring_);
  Result<std::unique_ptr<Transport>> transport = make_transport_(channel);
  KVTRIE_RETURN_IF_ERROR(transport.status());
  return std::make_shared<NodeClient>(loop_, std::move(channel), *std::move(transport), lookup_timeout_);
}

}  // namespace kvtrie
