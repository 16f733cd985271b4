#include "client/events/event_follower.h"

#include "client/lookup/fanout.h"
#include "common/async/spawn.h"
#include "common/cluster/greeting.h"
#include "common/transport/choice.h"

namespace kvtrie {
namespace {

constexpr auto kEventPollInterval = std::chrono::milliseconds(100);
constexpr auto kViewRefreshInterval = std::chrono::seconds(1);
constexpr auto kFirstAnswerTimeout = std::chrono::seconds(10);

v1::PollRequest PollRequestFor(const Topology& topology, const std::string& model) {
  v1::PollRequest request;
  *request.mutable_greeting() = GreetingFor(topology.view.cluster());
  request.set_model(model);
  return request;
}

}  // namespace

Result<std::unique_ptr<EventFollower>> EventFollower::Open(const std::string& address, const Credentials& credentials,
                                                           Options options) {
  const auto by_grpc = [](std::shared_ptr<Channel> channel) {
    return MakeTransport(TransportChoice::kGrpc, std::move(channel), {});
  };
  Result<std::unique_ptr<Router>> router = Router::Make(address, credentials, by_grpc, kFirstAnswerTimeout);
  KVTRIE_RETURN_IF_ERROR(router.status());
  KVTRIE_RETURN_IF_ERROR(SyncWait(LookupFanout::Greet(**router, After(kFirstAnswerTimeout))));
  const std::shared_ptr<const Topology> topology = (*router)->topology();
  const v1::PollRequest request = PollRequestFor(*topology, options.model);
  for (const SharedNode& link : topology->links) {
    const Status status = link->channel().Ask<v1::PollResponse>(request, After(options.node_timeout)).get().status();
    if (status.code() == Code::kDenied) return status;
    if (status.ok()) break;
  }
  return std::make_unique<EventFollower>(*std::move(router), std::move(options));
}

EventFollower::Update EventFollower::Poll() {
  if (Passed(refresh_at_)) {
    router_->Refresh();
    refresh_at_ = After(kViewRefreshInterval);
  }
  for (auto& [address, node] : nodes_) {
    if (node.answer.valid() && node.answer.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
      Hear(address, node, node.answer.get());
  }
  const std::shared_ptr<const Topology> topology = router_->topology();
  v1::PollRequest request = PollRequestFor(*topology, options_.model);
  for (const SharedNode& link : topology->links) {
    FollowedNode& node = nodes_[link->address()];
    if (node.answer.valid() || !Passed(node.ask_at)) continue;
    *request.mutable_cursor() = node.cursor;
    node.answer = link->channel().Ask<v1::PollResponse>(request, After(options_.node_timeout));
  }
  for (auto next = nodes_.begin(); next != nodes_.end();) {
    const auto place = next++;
    auto& [address, node] = *place;
    // One that is being asked gets its chance, since the silence may have been this process's own.
    const bool is_gone = !node.failure.ok() || !node.answer.valid();
    if (!is_gone || !Passed(node.heard_at + options_.node_timeout)) continue;
    notices_.push_back("no blocks are counted for " +
                       (node.failure.ok() ? address + ", which has left the cluster" : node.failure.message()));
    Reset(node);
    index_.RemoveCopies(std::move(node.superseded), Clock::now());
    nodes_.erase(place);
  }
  return {index_.TakeChanges(Clock::now()), std::exchange(notices_, {})};
}

void EventFollower::Hear(const std::string& address, FollowedNode& node, const Result<v1::PollResponse>& answer) {
  const Clock::time_point now = Clock::now();
  node.failure = answer.status();
  node.ask_at = answer.ok() && !answer->current() ? now : now + kEventPollInterval;
  if (!answer.ok()) return;
  node.heard_at = now;
  node.cursor = answer->cursor();
  if (answer->reset()) Reset(node);
  BlockIndex::Hashes removed;
  for (const v1::PollResponse::Segment& segment : answer->segments()) {
    const auto& hashes = segment.block_hashes();
    if (!hashes.empty()) {
      const auto [held, is_new] = node.segments.try_emplace(segment.id(), hashes.begin(), hashes.end());
      if (is_new) index_.AddCopies(held->second);
    } else if (const auto held = node.segments.extract(segment.id())) {
      removed.insert(removed.end(), held.mapped().begin(), held.mapped().end());
    }
  }
  index_.RemoveCopies(std::move(removed), now);
  if (!answer->current() || std::exchange(node.is_current, true)) return;
  index_.RemoveCopies(std::exchange(node.superseded, {}), now);
  notices_.push_back("following " + address + ", which has " + std::to_string(node.segments.size()) +
                     " segments with the model's block hashes");
}

void EventFollower::Reset(FollowedNode& node) {
  index_.RemoveCopies(std::exchange(node.superseded, {}), Clock::now());
  for (const auto& [id, hashes] : std::exchange(node.segments, {}))
    node.superseded.insert(node.superseded.end(), hashes.begin(), hashes.end());
  node.is_current = false;
}

}  // namespace kvtrie
