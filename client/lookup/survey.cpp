#include "client/lookup/survey.h"

#include <algorithm>
#include <condition_variable>

#include "common/cluster/greeting.h"
#include "common/rpc/wire.h"

namespace kvtrie {
namespace {

// How long a node is waited for when it can add nothing, or has been silent.
constexpr auto kShortGrace = std::chrono::milliseconds(20);

}  // namespace

class Survey::Round {
 public:
  Round(Router& router, std::span<const BlockPath> paths, const Question& question, Deadline deadline,
        std::span<const PathOrigin> origins = {})
      : router_(&router),
        topology_(router.topology()),
        paths_(paths),
        origins_(origins),
        question_(&question),
        deadline_(deadline),
        answered_(paths.size()),
        whole_(paths.size()) {}

  Survey Run() {
    if (Passed(deadline_)) {
      survey_.unasked_ = Error(Code::kDeadlineExceeded, "the deadline passed before the lookup");
      return std::move(survey_);
    }
    topology_->known() ? PlanPaths() : PlanGreetings();
    // From the tail, so that the head of a prompt that takes several requests tends to be the most recently used.
    for (size_t left = survey_.errands_.size(); left > 0; --left) Send(left - 1);
    Collect();
    if (news_) router_->Adopt(std::move(news_->first), news_->second);
    if (std::ranges::find(answered_, false) != answered_.end()) router_->Refresh();
    return std::move(survey_);
  }

  [[nodiscard]] bool outdated() const { return router_->topology()->view.placement() != topology_->view.placement(); }

 private:
  // Answers may come after the survey has ended.
  struct Inbox {
    std::mutex mutex;
    std::condition_variable filled;
    std::vector<std::pair<size_t, Result<v1::LookupResponse>>> answers;
  };

  void PlanGreetings() {
    for (const SharedLink& seed : topology_->links) {
      survey_.errands_.push_back({.node = seed, .desperate = seed->health() == NodeLink::Health::kSilent});
    }
  }

  void PlanPaths() {
    const View& view = topology_->view;
    std::vector<NodeLink::Health> health(topology_->links.size());
    std::ranges::transform(topology_->links, health.begin(), &NodeLink::health);
    const auto sound = [&health](uint32_t member) { return health[member] == NodeLink::Health::kSound; };
    const auto owns = [&view](uint32_t member) { return !view.members()[member].draining; };
    const auto unsettled = [&view](uint32_t member) { return view.members()[member].unsettled; };
    const bool moving = view.unsettled() && !question_->writes();

    std::vector<std::optional<uint32_t>> open_errands(health.size());
    View::Ranking ranking;
    survey_.first_sighting_.reserve(paths_.size() + 1);
    survey_.sightings_.reserve(paths_.size() * view.replicas());
    for (uint32_t path = 0; path < paths_.size(); ++path) {
      survey_.first_sighting_.push_back(static_cast<uint32_t>(survey_.sightings_.size()));
      ranking.clear();
      view.AppendBest(paths_[path].home, view.replicas(), owns, ranking);
      const auto owners = std::ssize(ranking);
      const bool any_sound = std::ranges::any_of(ranking, sound);
      if (moving) view.AppendBest(paths_[path].home, view.replicas() + 1, unsettled, ranking);
      for (auto member = ranking.begin(); member != ranking.end(); ++member) {
        const bool owner = member - ranking.begin() < owners;
        if (std::find(ranking.begin(), member, *member) != member) continue;
        if (!sound(*member) && ((any_sound && !question_->pin) || !owner)) continue;
        std::optional<uint32_t>& errand = open_errands[*member];
        if (!errand || survey_.errands_[*errand].paths.size() == kMaxPaths) {
          errand = survey_.errands_.size();
          survey_.errands_.push_back(
              {.node = topology_->links[*member], .desperate = health[*member] == NodeLink::Health::kSilent});
        }
        std::vector<uint32_t>& asked = survey_.errands_[*errand].paths;
        survey_.sightings_.push_back({*errand, static_cast<uint32_t>(asked.size()), owner});
        asked.push_back(path);
      }
    }
    survey_.first_sighting_.push_back(static_cast<uint32_t>(survey_.sightings_.size()));
    survey_.unasked_ = {Code::kUnavailable, "every node is draining"};
  }

  void AddOrigins(const Errand& errand, v1::LookupRequest& request) const {
    const PathOrigin* previous = nullptr;
    for (const uint32_t path : errand.paths) {
      const PathOrigin& origin = origins_[path];
      if (previous == nullptr || previous->strand != origin.strand) request.add_strands();
      previous = &origin;
      v1::LookupRequest::Strand& strand = *request.mutable_strands()->rbegin();
      strand.set_paths(strand.paths() + 1);
      strand.set_tokens(origin.tokens);
      strand.set_states(origin.state);
      if (!question_->log_probs.empty()) request.add_log_probabilities(origin.log_probability);
    }
  }

  void Send(size_t index) {
    const Errand& errand = survey_.errands_[index];
    v1::LookupRequest request;
    *request.mutable_greeting() = GreetingFor(topology_->view.cluster());
    request.set_view(topology_->view.fingerprint());
    request.set_purpose(question_->purpose);
    request.set_ttl_milliseconds(static_cast<uint64_t>(question_->ttl.count()));
    request.set_lease_milliseconds(static_cast<uint32_t>(question_->lease.count()));
    request.set_arriving(question_->arriving);
    if (question_->pin) request.add_pins(*question_->pin);
    if (question_->profile) request.set_profile(std::string(AsText(*question_->profile)));
    size_t links = 0;
    for (const uint32_t path : errand.paths) links += 2 + paths_[path].range.links();
    request.mutable_paths()->mutable_links()->reserve(links * sizeof(Link));
    for (const uint32_t path : errand.paths) AddToWire(paths_[path], *request.mutable_paths());
    if (!origins_.empty()) AddOrigins(errand, request);
    errand.node->Lookup(request, [inbox = inbox_, index, node = errand.node,
                                  leases = question_->leases](Result<v1::LookupResponse> answer) {
      if (answer.ok() && answer->lease() != 0 && leases) leases->Add(node, answer->lease());
      {
        const std::scoped_lock lock(inbox->mutex);
        inbox->answers.emplace_back(index, std::move(answer));
      }
      inbox->filled.notify_one();
    });
  }

  void Collect() {
    for (size_t pending = survey_.errands_.size(); pending > 0;) {
      const Deadline until = Patience();
      std::unique_lock lock(inbox_->mutex);
      if (!inbox_->filled.wait_until(lock, until, [this] { return !inbox_->answers.empty(); })) break;
      const auto answers = std::exchange(inbox_->answers, {});
      lock.unlock();
      for (const auto& [index, answer] : answers) {
        Errand& errand = survey_.errands_[index];
        errand.pending = false;
        errand.failure = answer.ok() ? Accept(errand, *answer) : answer.status();
      }
      pending -= answers.size();
    }
    for (Errand& errand : survey_.errands_) {
      if (errand.pending) errand.failure = Error(Code::kDeadlineExceeded, errand.node->address(), ": it is silent");
    }
  }

  Status Accept(Errand& errand, const v1::LookupResponse& answer) {
    Result<std::vector<BlockMatch>> matches = FromWire(answer, errand.paths.size());
    KVTRIE_RETURN_IF_ERROR(matches.status());
    KVTRIE_RETURN_IF_ERROR(Weigh(answer, errand.node));
    errand.matches = *std::move(matches);
    errand.has_profile = answer.has_profile();
    if (!first_answer_took_) first_answer_took_ = Clock::now() - began_;
    for (size_t slot = 0; slot < errand.paths.size(); ++slot) {
      const uint32_t path = errand.paths[slot];
      const TokenRange range = paths_[path].range;
      BlockMatch& match = errand.matches[slot];
      match.end = std::clamp(match.end, range.begin, range.end);
      answered_[path] = true;
      whole_[path] = whole_[path] || match.end == range.end;
    }
    return {};
  }

  // Where nodes disagree, the one that sees the most members is believed: asking too many costs no hit.
  Status Weigh(const v1::LookupResponse& answer, const SharedLink& source) {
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
  [[nodiscard]] Deadline Patience() const {
    Deadline until = began_;
    for (const Errand& errand : survey_.errands_) {
      if (errand.pending) until = std::max(until, PatienceWith(errand));
    }
    // What has been found so far must leave time to be fetched.
    return std::min(until, first_answer_took_ ? began_ + (deadline_ - began_) / 2 : deadline_);
  }

  [[nodiscard]] Deadline PatienceWith(const Errand& errand) const {
    const Clock::duration timeout = router_->lookup_timeout();
    if (errand.desperate) return began_ + kShortGrace;
    const auto all = [&errand](const std::vector<bool>& flags) {
      return std::ranges::all_of(errand.paths, [&flags](uint32_t path) { return flags[path]; });
    };
    // The call ends by itself, and then has opened the breaker for the next one.
    if (!first_answer_took_ || question_->needs_all() || !all(answered_)) return began_ + 2 * timeout;
    return std::min(errand.node->quiet_since(), began_) + *first_answer_took_ +
           (all(whole_) ? kShortGrace : timeout / 8);
  }

  Router* router_;
  const std::shared_ptr<const Topology> topology_;
  std::span<const BlockPath> paths_;
  std::span<const PathOrigin> origins_;
  const Question* question_;
  const Clock::time_point began_ = Clock::now();
  Deadline deadline_;
  const std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();

  Survey survey_;
  std::vector<bool> answered_;
  std::vector<bool> whole_;
  std::optional<Clock::duration> first_answer_took_;
  size_t most_members_ = 0;
  std::optional<std::pair<View, SharedLink>> news_;
};

Status Survey::Greet(Router& router, Deadline deadline) {
  if (router.topology()->known()) return {};
  const Question question = {.purpose = v1::LookupRequest::PURPOSE_PEEK};
  const Survey greetings = Round(router, {}, question, deadline).Run();
  if (router.topology()->known()) return {};
  const Status trouble = greetings.errands_.empty() ? greetings.unasked_ : greetings.AnyTrouble();
  return trouble.ok() ? Error(Code::kUnavailable, "the cluster's members cannot be reached") : trouble;
}

Survey Survey::Take(Router& router, std::span<const BlockPath> paths, const Question& question, Deadline deadline,
                    std::span<const PathOrigin> origins) {
  Survey survey;
  if (paths.empty()) return survey;
  survey.unasked_ = Greet(router, deadline);
  if (!survey.unasked_.ok()) return survey;
  Round first(router, paths, question, deadline, origins);
  survey = first.Run();
  if (!first.outdated() || Passed(deadline)) return survey;
  return Round(router, paths, question, deadline, origins).Run();
}

std::span<const Survey::Sighting> Survey::SightingsOf(size_t path) const {
  if (first_sighting_.empty()) return {};
  return std::span(sightings_).subspan(first_sighting_[path], first_sighting_[path + 1] - first_sighting_[path]);
}

const BlockMatch* Survey::MatchOf(const Sighting& sighting) const {
  const Errand& errand = ErrandOf(sighting);
  return errand.matches.empty() ? nullptr : &errand.matches[sighting.slot];
}

Status Survey::TroubleAt(size_t path) const {
  const std::span<const Sighting> sightings = SightingsOf(path);
  if (std::ranges::any_of(sightings, [this](const Sighting& one) { return one.owner && MatchOf(one) != nullptr; })) {
    return {};
  }
  return sightings.empty() || !sightings.front().owner ? unasked_ : ErrandOf(sightings.front()).failure;
}

Status Survey::AnyTrouble() const {
  Status trouble;
  for (const Errand& errand : errands_) {
    if (!errand.failure.ok() && trouble.code() != Code::kIncompatible) trouble = errand.failure;
  }
  return trouble;
}

}  // namespace kvtrie
