#include "client/lookup/fanout.h"

#include <algorithm>

#include "client/lookup/stamps.h"
#include "common/cluster/greeting.h"
#include "common/rpc/wire.h"

namespace kvtrie {
namespace {

// How long a node is waited for when it can add nothing, or has been silent.
constexpr auto kShortGrace = std::chrono::milliseconds(20);

constexpr int kMaxRounds = 3;

bool IsChanging(const View& view) { return view.unsettled() || std::ranges::any_of(view.members(), &Member::joining); }

// The owners if no member were joining, and none were in the middle of a drain.
View::Ranking EarlierOwners(const View& view, const Link& placement_key) {
  const auto owned = [&view](uint32_t index) {
    const Member& member = view.members()[index];
    return !member.joining && (!member.draining || member.unsettled);
  };
  View::Ranking owners;
  view.AppendBest(placement_key, view.replicas(), owned, owners);
  return owners;
}

// Those that may hold what the owners still lack. Newcomers are ranked apart, or many would crowd the others out. They
// hold only what reached them before they had all met.
void AppendHolders(const View& view, const Link& placement_key, View::Ranking& out) {
  for (const bool joining : {false, true}) {
    const auto may_hold = [&](uint32_t index) {
      return view.members()[index].unsettled && view.members()[index].joining == joining;
    };
    view.AppendBest(placement_key, (joining ? kMaxReplicas : view.replicas()) + 1, may_hold, out);
  }
}

}  // namespace

class LookupFanout::Round {
 public:
  Round(Router& router, std::span<const BlockPath> paths, const LookupOptions& lookup_options, Deadline deadline,
        std::span<const PathOrigin> origins = {})
      : router_(&router),
        topology_(router.topology()),
        paths_(paths),
        origins_(origins),
        lookup_options_(&lookup_options),
        deadline_(deadline),
        heard_(paths.size()) {}

  Task<LookupFanout> Run() {
    if (Passed(deadline_)) {
      fanout_.unasked_ = Error(Code::kDeadlineExceeded, "the deadline passed before the lookup");
      co_return std::move(fanout_);
    }
    topology_->known() ? PlanPaths() : PlanGreetings();
    // From the tail, so that the head of a prompt that takes several requests tends to be the most recently used.
    for (size_t left = fanout_.node_requests_.size(); left > 0; --left) Send(left - 1);
    co_await Collect();
    stamps_.Send();
    if (news_) router_->Adopt(std::move(news_->first), news_->second);
    if (!std::ranges::all_of(heard_, &Heard::of_owner)) {
      const std::shared_ptr<Signal> refreshed = router_->Refresh();
      // The owners may have left, and then another round finds what they have handed over.
      const Deadline until = After(std::min(router_->lookup_timeout() / 8, (deadline_ - Clock::now()) / 4));
      if (refreshed && refused_ && !news_) co_await refreshed->Wait(until);
    }
    co_return std::move(fanout_);
  }

  // Whether another round would ask nodes that matter, and that this one did not ask.
  [[nodiscard]] bool WorthRepeating() const {
    const bool whole = std::ranges::all_of(heard_, &Heard::whole);
    if (whole && lookup_options_->purpose == v1::LookupRequest::PURPOSE_READ) return false;
    const std::shared_ptr<const Topology> latest = router_->topology();
    if (latest->view.placement() != topology_->view.placement()) return true;
    if (whole) return false;
    if (left_any_out_ && refused_ && !std::ranges::all_of(heard_, &Heard::conclusive)) return true;
    const std::vector<Member>& known = topology_->view.members();
    const auto is_news = [&](const Member& member) {
      const auto before = std::ranges::find(known, member.address, &Member::address);
      return before == known.end() || (member.unsettled && !before->unsettled && !lookup_options_->writes());
    };
    return latest != topology_ && std::ranges::any_of(latest->view.members(), is_news);
  }

 private:
  // The answers about one path.
  struct Heard {
    bool of_owner = false;
    bool of_earlier_owner = false;
    bool whole = false;

    // That a new owner lacks a path says nothing of whether it is stored.
    [[nodiscard]] bool conclusive() const { return whole || (of_owner && of_earlier_owner); }
  };

  // Answers may come after the fan-out has ended.
  struct Inbox {
    using Answers = std::vector<std::pair<size_t, Result<v1::LookupResponse>>>;

    Answers Take() {
      const MutexLock lock(mutex);
      return std::exchange(answers, {});
    }

    Signal filled;
    Mutex mutex;
    Answers answers KVTRIE_GUARDED_BY(mutex);
  };

  void PlanGreetings() {
    for (const SharedNode& seed : topology_->links) {
      fanout_.node_requests_.push_back({.node = seed, .desperate = seed->health() == NodeClient::Health::kSilent});
    }
  }

  void PlanPaths() {
    const View& view = topology_->view;
    std::vector<NodeClient::Health> health(topology_->links.size());
    std::ranges::transform(topology_->links, health.begin(), &NodeClient::health);
    // A writer asks a node that has just refused, so that it has the node repaired if it is back.
    const auto sound = [&](uint32_t member) {
      return health[member] == NodeClient::Health::kSound ||
             (health[member] == NodeClient::Health::kRefusing && lookup_options_->writes());
    };
    const auto owns = [&view](uint32_t member) { return !view.members()[member].draining; };
    const bool moving = !lookup_options_->writes() && IsChanging(view);

    std::vector<std::optional<uint32_t>> open_node_requests(health.size());
    View::Ranking ranking;
    fanout_.first_replica_result_.reserve(paths_.size() + 1);
    fanout_.replica_results_.reserve(paths_.size() * view.replicas());
    for (uint32_t path = 0; path < paths_.size(); ++path) {
      fanout_.first_replica_result_.push_back(static_cast<uint32_t>(fanout_.replica_results_.size()));
      ranking.clear();
      view.AppendBest(paths_[path].placement_key, view.replicas(), owns, ranking);
      const auto owners = std::ssize(ranking);
      const View::Ranking earlier_owners = moving ? EarlierOwners(view, paths_[path].placement_key) : View::Ranking();
      const auto was_owner = [&](uint32_t member) { return !moving || std::ranges::count(earlier_owners, member) > 0; };
      const bool any_sound = std::ranges::any_of(ranking, [&](uint32_t one) { return sound(one) && was_owner(one); });
      if (moving) AppendHolders(view, paths_[path].placement_key, ranking);
      for (auto member = ranking.begin(); member != ranking.end(); ++member) {
        const bool owner = member - ranking.begin() < owners;
        if (std::find(ranking.begin(), member, *member) != member) continue;
        if (!sound(*member) && ((any_sound && !lookup_options_->pin) || !owner)) {
          left_any_out_ = true;
          continue;
        }
        std::optional<uint32_t>& node_request = open_node_requests[*member];
        if (!node_request || fanout_.node_requests_[*node_request].paths.size() == kMaxPaths) {
          node_request = fanout_.node_requests_.size();
          fanout_.node_requests_.push_back(
              {.node = topology_->links[*member], .desperate = health[*member] == NodeClient::Health::kSilent});
        }
        std::vector<uint32_t>& asked = fanout_.node_requests_[*node_request].paths;
        fanout_.replica_results_.push_back(
            {*node_request, static_cast<uint32_t>(asked.size()), owner, was_owner(*member)});
        asked.push_back(path);
      }
    }
    fanout_.first_replica_result_.push_back(static_cast<uint32_t>(fanout_.replica_results_.size()));
    fanout_.unasked_ = {Code::kUnavailable, "every node is draining"};
  }

  void AddOrigins(const NodeRequest& node_request, v1::LookupRequest& request) const {
    const PathOrigin* previous = nullptr;
    for (const uint32_t path : node_request.paths) {
      const PathOrigin& origin = origins_[path];
      if (previous == nullptr || previous->cache_group != origin.cache_group) request.add_strands();
      previous = &origin;
      v1::LookupRequest::Strand& cache_group = *request.mutable_strands()->rbegin();
      cache_group.set_paths(cache_group.paths() + 1);
      cache_group.set_tokens(origin.tokens);
      cache_group.set_states(origin.state);
      if (!lookup_options_->log_probs.empty()) request.add_log_probabilities(origin.log_probability);
    }
  }

  [[nodiscard]] std::vector<uint32_t> CacheGroupsOf(const NodeRequest& node_request) const {
    std::vector<uint32_t> groups;
    for (const uint32_t path : node_request.paths) {
      if (groups.empty() || groups.back() != origins_[path].cache_group) groups.push_back(origins_[path].cache_group);
    }
    return groups;
  }

  void Send(size_t index) {
    const NodeRequest& node_request = fanout_.node_requests_[index];
    v1::LookupRequest request;
    *request.mutable_greeting() = GreetingFor(topology_->view.cluster());
    request.set_view(topology_->view.fingerprint());
    request.set_purpose(lookup_options_->purpose);
    request.set_ttl_milliseconds(static_cast<uint64_t>(lookup_options_->ttl.count()));
    request.set_lease_milliseconds(static_cast<uint32_t>(lookup_options_->lease.count()));
    request.set_arriving(lookup_options_->arriving);
    request.set_uncounted(lookup_options_->uncounted);
    if (lookup_options_->retention != nullptr) {
      *request.mutable_retention() = *lookup_options_->retention;
    } else if (lookup_options_->pin) {
      request.add_pins(*lookup_options_->pin);
    }
    if (lookup_options_->profile) request.set_profile(std::string(AsText(*lookup_options_->profile)));
    size_t links = 0;
    for (const uint32_t path : node_request.paths) links += 2 + paths_[path].range.links();
    request.mutable_paths()->mutable_links()->reserve(links * sizeof(Link));
    for (const uint32_t path : node_request.paths) AddToWire(paths_[path], *request.mutable_paths());
    if (!origins_.empty()) AddOrigins(node_request, request);
    node_request.node->Lookup(request, [inbox = inbox_, index, node = node_request.node,
                                        leases = lookup_options_->leases](Result<v1::LookupResponse> answer) {
      if (answer.ok() && answer->lease() != 0 && leases) leases->Add(node, answer->lease());
      {
        const MutexLock lock(inbox->mutex);
        inbox->answers.emplace_back(index, std::move(answer));
      }
      inbox->filled.Notify();
    });
  }

  Task<> Collect() {
    for (size_t pending = fanout_.node_requests_.size(); pending > 0;) {
      const Deadline until = Timeout();
      co_await inbox_->filled.Wait(until);
      const Inbox::Answers answers = inbox_->Take();
      if (answers.empty() && Passed(until)) break;
      for (const auto& [index, answer] : answers) {
        NodeRequest& node_request = fanout_.node_requests_[index];
        node_request.pending = false;
        node_request.failure = answer.ok() ? Accept(node_request, *answer) : answer.status();
        refused_ = refused_ || node_request.failure.code() == Code::kUnavailable;
      }
      pending -= answers.size();
    }
    for (NodeRequest& node_request : fanout_.node_requests_) {
      if (node_request.pending)
        node_request.failure = Error(Code::kDeadlineExceeded, node_request.node->address(), ": it is silent");
    }
  }

  Status Accept(NodeRequest& node_request, const v1::LookupResponse& answer) {
    Result<std::vector<BlockMatch>> matches = FromWire(answer, node_request.paths.size());
    KVTRIE_RETURN_IF_ERROR(matches.status());
    KVTRIE_RETURN_IF_ERROR(Weigh(answer, node_request.node));
    node_request.matches = *std::move(matches);
    node_request.has_profile = answer.has_profile();
    if (!origins_.empty()) stamps_.Add(node_request.node, CacheGroupsOf(node_request), answer);
    if (!first_answer_took_) first_answer_took_ = Clock::now() - began_;
    for (size_t slot = 0; slot < node_request.paths.size(); ++slot) {
      const uint32_t path = node_request.paths[slot];
      const TokenRange range = paths_[path].range;
      BlockMatch& match = node_request.matches[slot];
      match.end = std::clamp(match.end, range.begin, range.end);
      Heard& heard = heard_[path];
      for (const ReplicaResult& replica_result : fanout_.ReplicaResultsOf(path)) {
        if (&fanout_.NodeRequestOf(replica_result) != &node_request) continue;
        heard.of_owner = heard.of_owner || replica_result.owner;
        heard.of_earlier_owner = heard.of_earlier_owner || replica_result.earlier_owner;
      }
      // An empty path asks for a listing, which even an empty node gives.
      heard.whole = heard.whole || (range.size() > 0 ? match.end == range.end : heard.conclusive());
    }
    return {};
  }

  // Where nodes disagree, the one that sees the most members is believed: asking too many costs no hit.
  Status Weigh(const v1::LookupResponse& answer, const SharedNode& source) {
    if (!answer.has_view()) {
      if (!topology_->known()) return Damaged(source->address(), ": it did not name its cluster's members");
      if (topology_->links.size() > most_members_) news_.reset();
      most_members_ = std::max(most_members_, topology_->links.size());
      return {};
    }
    Result<View> view = FromWire(answer.view());
    KVTRIE_RETURN_IF_ERROR(view.status());
    if (view->members().size() < most_members_) return {};
    most_members_ = view->members().size();
    news_ = {*std::move(view), source};
    return {};
  }

  // Until when the answers that are missing are worth waiting for.
  [[nodiscard]] Deadline Timeout() const {
    Deadline until = began_;
    for (const NodeRequest& node_request : fanout_.node_requests_) {
      if (node_request.pending) until = std::max(until, TimeoutWith(node_request));
    }
    // What has been found so far must leave time to be fetched.
    return std::min(until, first_answer_took_ ? began_ + (deadline_ - began_) / 2 : deadline_);
  }

  [[nodiscard]] Deadline TimeoutWith(const NodeRequest& node_request) const {
    const Clock::duration timeout = router_->lookup_timeout();
    if (node_request.desperate) return began_ + kShortGrace;
    const auto all = [&](auto holds) {
      return std::ranges::all_of(node_request.paths, [&](uint32_t path) { return std::invoke(holds, heard_[path]); });
    };
    // The call ends by itself, and then has opened the breaker for the next one.
    if (!first_answer_took_ || lookup_options_->pin || !all(&Heard::conclusive)) return began_ + 2 * timeout;
    NodeClient& node = *node_request.node;
    // It may be the only one that has what a reader lacks.
    if (node.slow() && (all(&Heard::whole) || lookup_options_->writes())) return began_ + *first_answer_took_ * 3 / 2;
    const bool adds_nothing = all(&Heard::whole) && !lookup_options_->writes();
    return std::min(node.quiet_since(), began_) + *first_answer_took_ + (adds_nothing ? kShortGrace : node.grace());
  }

  Router* router_;
  const std::shared_ptr<const Topology> topology_;
  std::span<const BlockPath> paths_;
  std::span<const PathOrigin> origins_;
  const LookupOptions* lookup_options_;
  const Clock::time_point began_ = Clock::now();
  Deadline deadline_;
  const std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();

  LookupFanout fanout_;
  Stamps stamps_;
  std::vector<Heard> heard_;
  bool left_any_out_ = false;
  bool refused_ = false;
  std::optional<Clock::duration> first_answer_took_;
  size_t most_members_ = 0;
  std::optional<std::pair<View, SharedNode>> news_;
};

Task<Status> LookupFanout::Greet(Router& router, Deadline deadline) {
  if (router.topology()->known()) co_return Status();
  const LookupOptions lookup_options = {.purpose = v1::LookupRequest::PURPOSE_PEEK};
  Round round(router, {}, lookup_options, deadline);
  const LookupFanout greetings = co_await round.Run();
  if (router.topology()->known()) co_return Status();
  const Status error = greetings.node_requests_.empty() ? greetings.unasked_ : greetings.AnyError();
  co_return error.ok() ? Error(Code::kUnavailable, "the cluster's members cannot be reached") : error;
}

Task<LookupFanout> LookupFanout::Take(Router& router, std::span<const BlockPath> paths,
                                      const LookupOptions& lookup_options, Deadline deadline,
                                      std::span<const PathOrigin> origins) {
  LookupFanout fanout;
  if (paths.empty()) co_return fanout;
  fanout.unasked_ = co_await Greet(router, deadline);
  if (!fanout.unasked_.ok()) co_return fanout;
  LookupOptions options = lookup_options;
  for (int rounds = 1;; ++rounds, options.uncounted = true) {
    Round round(router, paths, options, deadline, origins);
    fanout = co_await round.Run();
    if (rounds == kMaxRounds || Passed(deadline) || !round.WorthRepeating()) co_return fanout;
  }
}

PlacementRange LookupFanout::PlacementRangeAt(size_t index, const BlockPath& path) const {
  PlacementRange placement = {
      .range = {path.range.begin, path.range.begin}, .placement_key = path.placement_key, .error = ErrorAt(index)};
  for (const ReplicaResult& replica_result : ReplicaResultsOf(index)) {
    const BlockMatch* match = MatchOf(replica_result);
    const uint32_t end = match != nullptr ? match->end : path.range.begin;
    placement.replicas.push_back({NodeRequestOf(replica_result).node, end, replica_result.owner, match != nullptr});
    placement.range.end = std::max(placement.range.end, end);
    if (replica_result.owner && match == nullptr && placement.error.ok())
      placement.error = NodeRequestOf(replica_result).failure;
  }
  return placement;
}

std::span<const LookupFanout::ReplicaResult> LookupFanout::ReplicaResultsOf(size_t path) const {
  if (first_replica_result_.empty()) return {};
  return std::span(replica_results_)
      .subspan(first_replica_result_[path], first_replica_result_[path + 1] - first_replica_result_[path]);
}

const BlockMatch* LookupFanout::MatchOf(const ReplicaResult& replica_result) const {
  const NodeRequest& node_request = NodeRequestOf(replica_result);
  return node_request.matches.empty() ? nullptr : &node_request.matches[replica_result.slot];
}

Status LookupFanout::ErrorAt(size_t path) const {
  const std::span<const ReplicaResult> replica_results = ReplicaResultsOf(path);
  if (std::ranges::any_of(replica_results,
                          [this](const ReplicaResult& one) { return one.owner && MatchOf(one) != nullptr; })) {
    return {};
  }
  return replica_results.empty() || !replica_results.front().owner ? unasked_
                                                                   : NodeRequestOf(replica_results.front()).failure;
}

Status LookupFanout::AnyError() const {
  Status error;
  for (const NodeRequest& node_request : node_requests_) {
    if (!node_request.failure.ok() && error.code() != Code::kIncompatible) error = node_request.failure;
  }
  return error;
}

}  // namespace kvtrie
