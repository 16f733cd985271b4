#include "services/eviction/reuse_policy.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/base/limits.h"

namespace kvtrie {
namespace {

// The sample of waits spans at least this many of LRU's lifetimes.
constexpr Tick kSampledLifetimes = 4;

// What a prompt's last block loses of its worth, on many nodes, to the chance that an earlier one goes first.
constexpr float kPrefixRisk = 0.5F;

// The bounds on the work of one call.
constexpr int kReviewsAtOnce = 2;
constexpr int kAppraisalsAtOnce = 16;

Evictable* IfHeld(Evictable* entry) {
  return entry != nullptr && std::holds_alternative<ReuseState>(entry->state) ? entry : nullptr;
}

ReuseState& StateOf(Evictable& entry) { return std::get<ReuseState>(entry.state); }

// Of the prompt's tokens, those that belong on this node. The stops of one block overlap.
double PartOf(const Visit& visit) {
  uint32_t tokens = 0;
  uint32_t reached = 0;
  for (const Visit::Stop& stop : visit.stops) {
    const uint32_t begin = std::max(stop.range.begin, reached);
    reached = std::max(begin, stop.range.end);
    tokens += reached - begin;
  }
  return tokens < visit.tokens ? static_cast<double>(tokens) / visit.tokens : 1;
}

}  // namespace

ReusePolicy::ReusePolicy(uint64_t learning_bytes, EvictableFinder find)
    : find_(std::move(find)),
      model_(learning_bytes / 4),
      recent_(learning_bytes / 16),
      history_(learning_bytes - std::min(learning_bytes, model_.bytes() + learning_bytes / 16)) {}

Evictable* ReusePolicy::Find(EntryId id) const { return id == kNoEntry ? nullptr : IfHeld(find_(id)); }

Usage* ReusePolicy::UsageOf(Evictable* held, SegmentName name) const {
  if (held != nullptr) return &StateOf(*held).usage;
  History::Memory* const memory = history_.Find(name);
  return memory != nullptr ? &memory->usage : nullptr;
}

void ReusePolicy::Add(Evictable& entry, const Newcomer& newcomer) {
  entry.state = ReuseState{.name = newcomer.name, .order = newcomer.reloaded ? ++reloads_ : ++uses_};
  ReuseState& own = StateOf(entry);
  Evictable* parent = Find(newcomer.parent);
  // What no lookup has told of, and what is still to be continued or handed over, stays as long as it would under LRU.
  Tick shelter = shadow_.Lifetime(now());
  if (History::Memory* memory = history_.Find(newcomer.name); memory != nullptr && !newcomer.reloaded) {
    own.usage = memory->usage;
    if (parent == nullptr) parent = Find(memory->parent);
    memory->name = 0;
    recent_.Stored(own.usage.last, own.name, entry.id);
    const bool awaited = own.usage.has_sequel || (newcomer.hand_off && !own.usage.only_read);
    // Otherwise its writer's other streams get twice the time that this one took.
    if (!awaited) shelter = std::min(shelter, 2 * (now() - own.usage.last) + 1);
  }
  const auto bytes = static_cast<uint32_t>(std::clamp<uint64_t>(newcomer.bytes, 1, UINT32_MAX));
  newcomer.reloaded ? shadow_.Reload(own.usage, bytes) : shadow_.Resize(own.usage, bytes, now());
  own.usage.tokens = static_cast<uint16_t>(newcomer.range.size());
  own.usage.has_sequel = false;
  own.sheltered_until = now() + (newcomer.reloaded ? 1 : shelter);
  own.depth = std::max(newcomer.range.end, parent != nullptr ? StateOf(*parent).depth + 1U : 0) & 0x7FFFFF;
  bytes_ += own.usage.bytes;
  tokens_ += own.usage.tokens;
  List(entry);
  Adopt(own, parent);
  if (parent != nullptr) StateOf(*parent).sheltered_until = 0;
}

std::optional<ProposedStamp> ReusePolicy::Observe(const Visit& visit) {
  std::vector<Evictable*> stored(visit.stops.size());
  std::vector<Usage*> known(visit.stops.size());
  for (size_t index = 0; index < known.size(); ++index) {
    stored[index] = IfHeld(visit.stops[index].entry);
    known[index] = UsageOf(stored[index], visit.stops[index].name);
  }
  const Turn turn(visit, known, now());
  const double part = PartOf(visit);
  ProposedStamp proposed = {turn.stamp()};
  if (turn.is_new_request()) {
    clock_.Advance(part);
    if (!visit.writes) Score(visit, known, part, proposed.stamp);
  }
  // The sample is to span a time in which this node sees only some of the requests.
  const double horizon = static_cast<double>(kSampledLifetimes * shadow_.Lifetime(now())) / clock_.pace();
  model_.BeginRequest(std::max<size_t>(known.size(), 1), std::max<Tick>(static_cast<Tick>(horizon), 1));
  if (part < 1 && (turn.is_new_request() || std::ranges::count(known, nullptr) > 0)) {
    RecentVisits::Visit recent = {now(), part, proposed.stamp.lead()};
    for (size_t index = 0; index < known.size(); ++index) {
      Evictable* const entry = stored[index];
      recent.stops.push_back({entry != nullptr ? entry->id : kNoEntry,
                              entry != nullptr ? StateOf(*entry).name : visit.stops[index].name,
                              known[index] != nullptr ? *known[index] : Usage()});
    }
    proposed.visit = recent_.Add(std::move(recent));
  }
  Record(visit, turn, stored);
  model_.Train(now());
  Review(kReviewsAtOnce);
  return proposed;
}

void ReusePolicy::Restamp(uint64_t visit, const Stamp& merged) {
  const std::optional<RecentVisits::Visit> recent = recent_.Take(visit);
  if (!recent) return;
  AddLead(recent->lead, -recent->part);
  AddLead(merged.lead(), recent->part);
  const Turn turn(merged);
  for (const RecentVisits::Stop& stop : recent->stops) {
    Usage* const usage = UsageOf(Find(stop.entry), stop.name);
    // A later request has had its say.
    if (usage == nullptr || usage->uses > OneMore(stop.before.uses)) continue;
    turn.Apply(stop.before, recent->tick, *usage);
    model_.Restart(stop.name, *usage);
  }
}

// A hit ends at the first block that is missing, on whichever node that belongs.
void ReusePolicy::Score(const Visit& visit, std::span<Usage* const> known, double part, Stamp& stamp) {
  double lru_stops = 0;
  double lru_hits = 0;
  for (const Usage* usage : known) {
    const double chance = usage != nullptr ? shadow_.ChanceOf(*usage) : 0;
    if (chance == 0) break;
    lru_stops += chance;
    lru_hits += chance * usage->tokens;
  }
  const auto begin_of = [&visit](ptrdiff_t stop) {
    return stop < std::ssize(visit.stops) ? visit.stops[static_cast<size_t>(stop)].range.begin : visit.tokens;
  };
  stamp.hit_tokens = begin_of(std::ranges::find(visit.stops, nullptr, &Visit::Stop::entry) - visit.stops.begin());
  stamp.lru_tokens = begin_of(std::lround(lru_stops));
  score_.Fade(clock_.pace(), static_cast<double>(shadow_.Lifetime(now())), shadow_.is_full());
  score_.lru_hits += lru_hits;
  AddLead(stamp.lead(), part);
}

// Each node counts its part, so that their sum has each request once. Until the next merge, that stands for the
// others'.
void ReusePolicy::AddLead(int64_t tokens, double part) {
  score_.AddLead(tokens, part);
  if (cluster_score_) cluster_score_->AddLead(tokens, part * nodes_);
}

PolicyState ReusePolicy::standing() const {
  const LruScore& score = cluster_score_ ? *cluster_score_ : score_;
  return {score.gain(), score.trust()};
}

std::optional<Learned> ReusePolicy::learned() const { return Learned{model_.curves(), score_, clock_.last_requests()}; }

void ReusePolicy::Follow(const Learned* merged) {
  nodes_ = merged != nullptr ? static_cast<float>(merged->nodes) : 1;
  model_.Follow(merged);
  clock_.Merge(merged != nullptr ? merged->requests : clock_.last_requests());
  cluster_score_ = merged != nullptr ? std::optional(merged->score) : std::nullopt;
}

void ReusePolicy::Restore(const Learned& earlier) {
  model_.Restore(earlier);
  score_ = earlier.score;
}

void ReusePolicy::Record(const Visit& visit, const Turn& turn, std::span<Evictable* const> stored) {
  size_t to_write =
      visit.writes ? static_cast<size_t>(std::ranges::count(stored, nullptr)) + (visit.state != 0 ? 1 : 0) : 0;
  Evictable* previous = nullptr;
  Usage last;
  for (size_t index = 0; index < stored.size(); ++index) {
    if (Evictable* const entry = stored[index]) {
      ReuseState& own = StateOf(*entry);
      Learn(visit, turn, index, own.name, own.usage);
      const bool continued = to_write > 0 && (index + 1 == stored.size() || stored[index + 1] == nullptr);
      Use(*entry, ShelterAfter(visit, own, continued));
      // The blocks between the two may have come later than this one, or lie on other nodes.
      if (previous != nullptr && previous->id != own.parent && Find(own.parent) == nullptr) Adopt(own, previous);
      previous = entry;
      last = own.usage;
    } else if (visit.stops[index].name != 0) {
      History::Memory& memory = Recall(visit.stops[index].name);
      Learn(visit, turn, index, memory.name, memory.usage);
      if (visit.writes) memory.usage.has_sequel = --to_write > 0;
      memory.parent = previous != nullptr ? previous->id : kNoEntry;
      last = memory.usage;
    }
  }
  if (visit.state != 0 && !stored.empty()) RecordState(visit.state, previous, last);
}

// A read ends a shelter, since a hand-off has then been taken.
Tick ReusePolicy::ShelterAfter(const Visit& visit, const ReuseState& entry, bool continued) const {
  return std::max(visit.writes ? entry.sheltered_until : 0, now() + (continued ? shadow_.Lifetime(now()) : 1));
}

// No lookup names a state that it hits, so a state is judged by the rows that it follows.
void ReusePolicy::RecordState(SegmentName name, const Evictable* follows, const Usage& rows) {
  History::Memory& memory = Recall(name);
  memory = {name, follows != nullptr ? follows->id : kNoEntry, rows};
  memory.usage.sample = Usage::kUnsampled;
  memory.usage.in_lru = memory.usage.has_sequel = memory.usage.is_tail = false;
}

void ReusePolicy::Learn(const Visit& visit, const Turn& turn, size_t stop, SegmentName name, Usage& usage) {
  const bool begins = turn.is_new_request() || usage.uses == 0;
  if (begins) model_.End(name, usage, now(), /*reused=*/true);
  turn.Apply(Usage(usage), now(), usage);
  if (begins) {
    usage.uses = OneMore(usage.uses);
    usage.was_read = !visit.writes || !turn.is_new_request();
  }
  usage.prompt_tokens = begins ? visit.tokens : std::max(usage.prompt_tokens, visit.tokens);
  usage.is_tail = visit.stops[stop].range.end >= usage.prompt_tokens;
  usage.only_read = !visit.writes;
  if (const std::optional<float> prior = visit.stops[stop].log_probability) {
    usage.surprisal = Octave(2 * static_cast<uint64_t>(std::clamp(-*prior, 0.F, 1e8F)) + 1);
  }
  shadow_.Use(usage, now());
  begins ? model_.Begin(name, usage) : model_.Restart(name, usage);
}

void ReusePolicy::KeepFor(std::span<Evictable* const> path, Tick shelter) {
  for (Evictable* const entry : path) {
    if (IfHeld(entry) == nullptr) continue;
    shadow_.Use(StateOf(*entry).usage, now());
    Use(*entry, std::max(StateOf(*entry).sheltered_until, now() + shelter));
  }
}

// Each time for twice as long, so that a pin costs little and a lease changes little.
void ReusePolicy::PassOver(Evictable& victim) {
  if (IfHeld(&victim) != nullptr) Use(victim, now() + (now() - StateOf(victim).usage.last) + 1);
}

void ReusePolicy::Remove(Evictable& entry) {
  if (IfHeld(&entry) == nullptr) return;
  Unlist(entry);
  const ReuseState& own = StateOf(entry);
  if (Evictable* parent = Find(own.parent); parent != nullptr && --StateOf(*parent).children == 0) List(*parent);
  bytes_ -= own.usage.bytes;
  tokens_ -= own.usage.tokens;
  if (own.name != 0 && own.usage.prompt_tokens > 0) Recall(own.name).usage = own.usage;
  entry.state = {};
}

Evictable* ReusePolicy::Victim(EntryId spared) {
  if (by_order_.empty()) return nullptr;
  shadow_.SetCapacity(bytes_);
  const auto first_but_spared = [spared](const auto& leaves) {
    const auto first = leaves.begin();
    return (first->second->id == spared && leaves.size() > 1 ? std::next(first) : first)->second;
  };
  Evictable* const oldest = first_but_spared(by_order_);
  const float trust = Trust();
  if (trust == 0) return oldest;
  Review(1);
  if (by_worth_.empty()) return oldest;
  if (StateOf(*oldest).worth >= 0) Appraise(*oldest);
  // A worth may have risen since it was listed.
  Evictable* least = nullptr;
  for (int tries = 0; tries < kAppraisalsAtOnce && least != first_but_spared(by_worth_); ++tries) {
    least = first_but_spared(by_worth_);
    Appraise(*least);
  }
  const float least_worth = StateOf(*least).worth;
  const float oldest_worth = StateOf(*oldest).worth;
  bar_ += (least_worth - bar_) / 64;
  return least->id == spared || (oldest_worth >= 0 && least_worth > trust * oldest_worth) ? oldest : least;
}

bool ReusePolicy::Doubts(SegmentName name) const {
  const History::Memory* memory = history_.Find(name);
  return memory != nullptr && WorthOf(memory->usage) < Trust() * bar_;
}

History::Memory& ReusePolicy::Recall(SegmentName name) {
  History::Memory& place = history_.PlaceFor(name);
  if (place.name == name) return place;
  if (place.name != 0) model_.End(place.name, place.usage, now(), /*reused=*/false);
  return place = {.name = name};
}

void ReusePolicy::Use(Evictable& entry, Tick sheltered_until) {
  Unlist(entry);
  StateOf(entry).order = ++uses_;
  StateOf(entry).sheltered_until = sheltered_until;
  List(entry);
}

void ReusePolicy::Adopt(ReuseState& child, Evictable* parent) {
  if (parent == nullptr || StateOf(*parent).depth >= child.depth) return;
  Unlist(*parent);
  ++StateOf(*parent).children;
  child.parent = parent->id;
}

void ReusePolicy::List(Evictable& entry) {
  const ReuseState& own = StateOf(entry);
  if (own.children > 0) return;
  by_order_.try_emplace(by_order_.end(), own.order, &entry);
  by_shelter_.try_emplace({own.sheltered_until, entry.id}, &entry);
}

void ReusePolicy::Unlist(Evictable& entry) {
  ReuseState& own = StateOf(entry);
  if (own.children > 0) return;
  by_order_.erase(own.order);
  own.worth < 0 ? by_shelter_.erase({own.sheltered_until, entry.id}) : by_worth_.erase({own.worth, entry.id});
  own.worth = -1;
}

void ReusePolicy::Appraise(Evictable& leaf) {
  ReuseState& own = StateOf(leaf);
  if (own.appraised == (now() & 0x1FF) && own.worth >= 0) return;
  own.appraised = now() & 0x1FF;
  own.worth < 0 ? by_shelter_.erase({own.sheltered_until, leaf.id}) : by_worth_.erase({own.worth, leaf.id});
  own.worth = WorthOf(own.usage) * ChanceOfPrefix(own);
  by_worth_.try_emplace({own.worth, leaf.id}, &leaf);
}

// Worths change with age and with the model, so all leaves take turns.
void ReusePolicy::Review(int leaves) {
  for (int count = 0; count < kAppraisalsAtOnce && !by_shelter_.empty() && by_shelter_.begin()->first.first <= now();
       ++count) {
    Appraise(*by_shelter_.begin()->second);
  }
  for (int count = 0; count < leaves && !by_worth_.empty(); ++count) {
    auto next = by_order_.upper_bound(reviewed_);
    if (next == by_order_.end()) next = by_order_.begin();
    reviewed_ = next->first;
    if (const auto later = std::next(next); later != by_order_.end()) {
      __builtin_prefetch(later->second);
      __builtin_prefetch(later->second + 1);
    }
    if (StateOf(*next->second).worth >= 0) Appraise(*next->second);
  }
}

// A block is of use only while the other nodes keep those before it, and they do not all evict at the same moment.
float ReusePolicy::ChanceOfPrefix(const ReuseState& leaf) const {
  const float before = static_cast<float>(leaf.depth) / static_cast<float>(std::max(leaf.usage.prompt_tokens, 1U));
  return 1 - kPrefixRisk * (1 - 1 / nodes_) * std::min(before, 1.F);
}

// In hits for each tick, of an entry with the usual bytes to a token. States, split markers and profiles serve other
// tokens than their own, and pass for such entries.
float ReusePolicy::WorthOf(const Usage& usage) const {
  const float rate = model_.HitRate(usage.traits(), now() - usage.last);
  if (usage.tokens <= 1 || tokens_ == 0) return rate;
  return rate * (static_cast<float>(usage.tokens) / static_cast<float>(usage.bytes)) *
         (static_cast<float>(bytes_) / static_cast<float>(tokens_));
}

}  // namespace kvtrie
