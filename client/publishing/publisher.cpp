#include "client/publishing/publisher.h"

#include <algorithm>

#include "client/lookup/fanout.h"
#include "common/async/spawn.h"
#include "common/base/random_id.h"
#include "common/cluster/greeting.h"
#include "common/transport/choice.h"
#include "common/transport/grpc/profile_transfer.h"

namespace kvtrie {
namespace {

constexpr auto kLongestUpload = std::chrono::minutes(30);

}  // namespace

std::vector<SharedNode> NodesInTurn(Router& router) {
  std::vector<SharedNode> nodes = router.topology()->links;
  std::ranges::rotate(nodes, nodes.begin() + static_cast<ptrdiff_t>(RandomId() % nodes.size()));
  std::ranges::stable_partition(nodes,
                                [](const SharedNode& node) { return node->health() == NodeClient::Health::kSound; });
  return nodes;
}

Result<std::vector<v1::Publication>> ListPublications(Router& router, const std::string& checkpoint,
                                                      Deadline deadline) {
  v1::ListProfilesRequest request;
  *request.mutable_greeting() = GreetingFor(router.topology()->view.cluster());
  request.set_checkpoint(checkpoint);
  Status failure;
  for (const SharedNode& node : NodesInTurn(router)) {
    const Deadline soon = std::min(deadline, After(router.lookup_timeout()));
    const auto answer = node->channel().Ask<v1::ListProfilesResponse>(request, soon).get();
    if (answer.ok()) {
      const auto& listed = answer->publications().publications();
      return std::vector(listed.begin(), listed.end());
    }
    failure = answer.status();
    if (Passed(deadline)) break;
  }
  return failure;
}

const v1::Publication* CurrentOf(std::span<const v1::Publication> publications, const std::string& checkpoint) {
  const auto current = std::ranges::find_if(
      publications, [&](const v1::Publication& one) { return one.checkpoint() == checkpoint && !one.rolled_back(); });
  return current == publications.end() ? nullptr : &*current;
}

Result<Publisher> Publisher::Open(const std::string& address, const Credentials& credentials, Clock::duration timeout) {
  const auto by_grpc = [](std::shared_ptr<Channel> channel) {
    return MakeTransport(TransportChoice::kGrpc, std::move(channel), {});
  };
  Result<std::unique_ptr<Router>> router = Router::Make(address, credentials, by_grpc, timeout);
  KVTRIE_RETURN_IF_ERROR(router.status());
  KVTRIE_RETURN_IF_ERROR(SyncWait(LookupFanout::Greet(**router, After(timeout))));
  return Publisher(*std::move(router), timeout);
}

Status Publisher::CheckRight() { return TellAll(nullptr); }

// It uploads the file to as many nodes as a block has replicas. The others fetch it from those.
Result<v1::Publication> Publisher::Publish(const ProfileFile& file) {
  KVTRIE_RETURN_IF_ERROR(CheckRight());
  std::vector<SharedNode> holders;
  Status refusal;
  for (const SharedNode& node : NodesInTurn(*router_)) {
    if (holders.size() >= router_->topology()->view.replicas()) break;
    const Status offered = OfferProfile(node->channel(), file.profile->hash(), file.bytes, After(kLongestUpload));
    if (offered.ok()) {
      holders.push_back(node);
    } else {
      refusal = offered;
    }
  }
  if (holders.empty()) return Error(refusal.code(), "no node took the profile: ", refusal.message());

  v1::Publication publication;
  publication.set_checkpoint(file.profile->checkpoint());
  publication.set_profile(std::string(AsText(file.profile->hash())));
  publication.set_model(file.model);
  publication.set_bytes(file.bytes.size());
  const Result<v1::PublishResponse> first = Ask(*holders.back(), &publication).get();
  KVTRIE_RETURN_IF_ERROR(first.status());
  std::ignore = TellAll(&first->publication());
  return first->publication();
}

Status Publisher::RollBack(v1::Publication publication) {
  publication.set_rolled_back(true);
  return TellAll(&publication);
}

std::future<Result<v1::PublishResponse>> Publisher::Ask(NodeClient& node, const v1::Publication* publication) {
  v1::PublishRequest request;
  *request.mutable_greeting() = GreetingFor(router_->topology()->view.cluster());
  if (publication != nullptr) *request.mutable_publication() = *publication;
  return node.channel().Ask<v1::PublishResponse>(request, After(timeout_));
}

Status Publisher::TellAll(const v1::Publication* publication) {
  std::vector<std::future<Result<v1::PublishResponse>>> answers;
  for (const SharedNode& node : NodesInTurn(*router_)) answers.push_back(Ask(*node, publication));
  std::optional<Status> best;
  for (auto& answer : answers) {
    if (const Status status = answer.get().status(); !best || status.ok()) best = status;
  }
  return best.value_or(Status());
}

}  // namespace kvtrie
