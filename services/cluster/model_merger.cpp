#include "services/cluster/model_merger.h"

#include <ranges>

#include "common/base/sleep.h"
#include "common/cluster/greeting.h"
#include "services/shard/learned_wire.h"

namespace kvtrie {
namespace {

constexpr Clock::duration kMergeInterval = std::chrono::seconds(2);

// More take turns. Each is about 7 kB from each member that is asked.
constexpr size_t kTenantsAtOnce = 32;

std::vector<Learned> PartsOf(const std::string& tenant, std::span<const v1::LearnedResponse> responses) {
  std::vector<Learned> parts;
  for (const v1::LearnedResponse& response : responses) {
    const auto wire = response.learned().find(tenant);
    if (wire == response.learned().end()) continue;
    if (std::optional<Learned> part = FromWire(wire->second)) parts.push_back(*std::move(part));
  }
  return parts;
}

}  // namespace

ModelMerger::ModelMerger(CacheStore& store, MembershipView& membership_view)
    : store_(&store), membership_view_(&membership_view), thread_([this](const std::stop_token& stop) { Run(stop); }) {}

v1::LearnedResponse ModelMerger::Answer(CacheStore& store, const v1::LearnedRequest& request) {
  v1::LearnedResponse response;
  for (const std::string& tenant : request.tenants() | std::views::take(kTenantsAtOnce)) {
    if (const std::optional<Learned> learned = store.LearnedBy(tenant))
      ToWire(*learned, (*response.mutable_learned())[tenant]);
  }
  return response;
}

void ModelMerger::Run(const std::stop_token& stop) {
  for (size_t next = 0; !stop.stop_requested();) {
    const Deadline again = After(kMergeInterval);
    const std::vector<std::string> tenants = store_->tenants();
    if (next >= tenants.size()) next = 0;
    v1::LearnedRequest request;
    *request.mutable_greeting() = GreetingFor(membership_view_->cluster());
    for (const size_t end = std::min(next + kTenantsAtOnce, tenants.size()); next < end; ++next)
      request.add_tenants(tenants[next]);
    Merge(request, stop);
    SleepUntil(stop, again);
  }
}

void ModelMerger::Merge(const v1::LearnedRequest& request, const std::stop_token& stop) {
  const MembershipView::ClusterState state = membership_view_->cluster_state();
  const std::vector<Member>& members = state.view->members();
  const Deadline deadline = After(kMergeInterval / 2);
  std::vector<v1::LearnedResponse> responses;
  std::vector<std::future<Result<v1::LearnedResponse>>> awaited;
  size_t serving = 0;
  for (size_t index = 0; index < members.size() && state.self; ++index) {
    if (members[index].draining || ++serving > kMergedNodes) continue;
    if (index == *state.self) {
      responses.push_back(Answer(*store_, request));
    } else {
      awaited.push_back(membership_view_->ChannelTo(members[index])->Ask<v1::LearnedResponse>(request, deadline));
    }
  }
  for (auto& future : awaited) {
    while (future.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
      if (stop.stop_requested()) return;
    }
    if (Result<v1::LearnedResponse> response = future.get(); response.ok()) responses.push_back(*std::move(response));
  }
  for (const std::string& tenant : request.tenants()) {
    const std::vector<Learned> parts = PartsOf(tenant, responses);
    if (parts.empty() || serving == 1) {
      store_->Follow(tenant, nullptr);
    } else {
      const Learned merged = MergeLearned(parts, static_cast<double>(serving) / state.view->replicas());
      store_->Follow(tenant, &merged);
    }
  }
}

}  // namespace kvtrie
