#include "services/eviction/reuse_policy.h"

#include <algorithm>
#include <utility>

#include "common/base/limits.h"

namespace kvtrie {
namespace {

// The sample of waits spans at least this many of LRU's lifetimes.
constexpr Tick kSampledLifetimes = 4;

// The bounds on the work of one call.
constexpr int kReviewsAtOnce = 2;
constexpr int kAppraisalsAtOnce = 16;

Evictable* IfHeld(Evictable* entry) {
  return entry != nullptr && std::holds_alternative<ReuseState>(entry->state) ? entry : nullptr;
}

ReuseState& StateOf(Evictable& entry) { return std::get<ReuseState>(entry.state); }

}  // namespace

ReusePolicy::ReusePolicy(uint64_t learning_bytes, EvictableFinder find)
    : find_(std::move(find)),
      model_(learning_bytes / 4),
      history_(learning_bytes - std::min(learning_bytes, model_.bytes())) {}

Evictable* ReusePolicy::Find(EntryId id) const { return id == kNoEntry ? nullptr : IfHeld(find_(id)); }

void ReusePolicy::Add(Evictable& entry, const Newcomer& newcomer) {
  entry.state = ReuseState{.name = newcomer.name, .order = newcomer.reloaded ? ++reloads_ : ++uses_};
  ReuseState& own = StateOf(entry);
  Evictable* parent = Find(newcomer.parent);
  // What no lookup has told of, and what is still to be continued or handed over, stays as long as it would under LRU.
  Tick shelter = shadow_.Lifetime(now_);
  if (History::Memory* memory = history_.Find(newcomer.name); memory != nullptr && !newcomer.reloaded) {
    own.usage = memory->usage;
    if (parent == nullptr) parent = Find(memory->parent);
    memory->name = 0;
    const bool awaited = own.usage.has_sequel || (newcomer.hand_off && !own.usage.only_read);
    // Otherwise its writer's other streams get twice the time that this one took.
    if (!awaited) shelter = std::min(shelter, 2 * (now_ - own.usage.last) + 1);
  }
  const auto bytes = static_cast<uint32_t>(std::clamp<uint64_t>(newcomer.bytes, 1, UINT32_MAX));
  newcomer.reloaded ? shadow_.Reload(own.usage, bytes) : shadow_.Resize(own.usage, bytes, now_);
  own.usage.tokens = static_cast<uint16_t>(newcomer.range.size());
  own.usage.has_sequel = false;
  own.sheltered_until = now_ + (newcomer.reloaded ? 1 : shelter);
  own.depth = std::max(newcomer.range.end, parent != nullptr ? StateOf(*parent).depth + 1U : 0) & 0x7FFFFF;
  bytes_ += own.usage.bytes;
  tokens_ += own.usage.tokens;
  List(entry);
  Adopt(own, parent);
  if (parent != nullptr) StateOf(*parent).sheltered_until = 0;
}

void ReusePolicy::Observe(const Visit& visit) {
  std::vector<Evictable*> stored(visit.stops.size());
  std::vector<Usage*> known(visit.stops.size());
  for (size_t index = 0; index < known.size(); ++index) {
    stored[index] = IfHeld(visit.stops[index].entry);
    if (stored[index] != nullptr) {
      known[index] = &StateOf(*stored[index]).usage;
    } else if (History::Memory* memory = history_.Find(visit.stops[index].name)) {
      known[index] = &memory->usage;
    }
  }
  const Turn turn(visit, known, now_);
  if (turn.is_new_request()) {
    ++now_;
    if (!visit.writes) Score(visit, known);
  }
  model_.BeginRequest(std::max<size_t>(known.size(), 1), kSampledLifetimes * shadow_.Lifetime(now_));
  Record(visit, turn, stored);
  model_.Train(now_);
  Review(kReviewsAtOnce);
}

void ReusePolicy::Score(const Visit& visit, std::span<Usage* const> known) {
  double own_hits = 0;
  double lru_hits = 0;
  for (size_t index = 0; index < known.size(); ++index) {
    if (known[index] == nullptr) continue;
    if (visit.stops[index].entry != nullptr) own_hits += known[index]->tokens;
    lru_hits += shadow_.ChanceOf(*known[index]) * known[index]->tokens;
  }
  const double share = static_cast<double>(known.size() * kBlockTokens) / std::max(visit.tokens, 1U);
  share_ += (std::min(share, 1.0) - share_) / 64;
  // A block that only this policy has kept is of no use unless the other nodes have kept those before it.
  if (own_hits > lru_hits) own_hits = lru_hits + (own_hits - lru_hits) * share_;
  shadow_.Score(own_hits, lru_hits, now_);
}

void ReusePolicy::Record(const Visit& visit, const Turn& turn, std::span<Evictable* const> stored) {
  size_t to_write =
      visit.writes ? static_cast<size_t>(std::ranges::count(stored, nullptr)) + (visit.state != 0 ? 1 : 0) : 0;
  Evictable* previous = nullptr;
  Usage last;
  for (size_t index = 0; index < stored.size(); ++index) {
    if (Evictable* const entry = stored[index]) {
      ReuseState& own = StateOf(*entry);
      Learn(turn, index, own.name, own.usage);
      const bool continued = to_write > 0 && (index + 1 == stored.size() || stored[index + 1] == nullptr);
      Use(*entry, ShelterAfter(visit, own, continued));
      // The blocks between the two may have come later than this one, or lie on other nodes.
      if (previous != nullptr && previous->id != own.parent && Find(own.parent) == nullptr) Adopt(own, previous);
      previous = entry;
      last = own.usage;
    } else if (visit.stops[index].name != 0) {
      History::Memory& memory = Recall(visit.stops[index].name);
      Learn(turn, index, memory.name, memory.usage);
      if (visit.writes) memory.usage.has_sequel = --to_write > 0;
      memory.parent = previous != nullptr ? previous->id : kNoEntry;
      last = memory.usage;
    }
  }
  if (visit.state != 0 && !stored.empty()) RecordState(visit.state, previous, last);
}

// A read ends a shelter, since a hand-off has then been taken.
Tick ReusePolicy::ShelterAfter(const Visit& visit, const ReuseState& entry, bool continued) const {
  return std::max(visit.writes ? entry.sheltered_until : 0, now_ + (continued ? shadow_.Lifetime(now_) : 1));
}

// No lookup names a state that it hits, so a state is judged by the rows that it follows.
void ReusePolicy::RecordState(SegmentName name, const Evictable* follows, const Usage& rows) {
  History::Memory& memory = Recall(name);
  memory = {name, follows != nullptr ? follows->id : kNoEntry, rows};
  memory.usage.sample = Usage::kUnsampled;
  memory.usage.in_lru = memory.usage.has_sequel = memory.usage.is_tail = false;
}

void ReusePolicy::Learn(const Turn& turn, size_t stop, SegmentName name, Usage& usage) {
  const bool begins = turn.is_new_request() || usage.uses == 0;
  if (begins) model_.End(name, usage, now_, /*reused=*/true);
  turn.Apply(stop, usage);
  shadow_.Use(usage, now_);
  begins ? model_.Begin(name, usage) : model_.Restart(name, usage);
}

void ReusePolicy::KeepFor(std::span<Evictable* const> path, Tick shelter) {
  for (Evictable* const entry : path) {
    if (IfHeld(entry) == nullptr) continue;
    shadow_.Use(StateOf(*entry).usage, now_);
    Use(*entry, std::max(StateOf(*entry).sheltered_until, now_ + shelter));
  }
}

// Each time for twice as long, so that a pin costs little and a lease changes little.
void ReusePolicy::PassOver(Evictable& victim) {
  if (IfHeld(&victim) != nullptr) Use(victim, now_ + (now_ - StateOf(victim).usage.last) + 1);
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
  const float margin = Margin();
  if (margin == 0) return oldest;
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
  return least->id == spared || (oldest_worth >= 0 && least_worth > margin * oldest_worth) ? oldest : least;
}

bool ReusePolicy::Doubts(SegmentName name) const {
  const History::Memory* memory = history_.Find(name);
  return memory != nullptr && WorthOf(memory->usage) < Margin() * bar_;
}

// Nodes that share a prompt must evict it together, and they agree on its age and on a plain difference in worth.
float ReusePolicy::Margin() const { return static_cast<float>(shadow_.standing().trust * share_); }

History::Memory& ReusePolicy::Recall(SegmentName name) {
  History::Memory& place = history_.PlaceFor(name);
  if (place.name == name) return place;
  if (place.name != 0) model_.End(place.name, place.usage, now_, /*reused=*/false);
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
  if (own.appraised == (now_ & 0x1FF) && own.worth >= 0) return;
  own.appraised = now_ & 0x1FF;
  own.worth < 0 ? by_shelter_.erase({own.sheltered_until, leaf.id}) : by_worth_.erase({own.worth, leaf.id});
  own.worth = WorthOf(own.usage);
  by_worth_.try_emplace({own.worth, leaf.id}, &leaf);
}

// Worths change with age and with the model, so all leaves take turns.
void ReusePolicy::Review(int leaves) {
  for (int count = 0; count < kAppraisalsAtOnce && !by_shelter_.empty() && by_shelter_.begin()->first.first <= now_;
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

// In hits for each tick, of an entry with the usual bytes to a token. States, split markers and profiles serve other
// tokens than their own, and pass for such entries.
float ReusePolicy::WorthOf(const Usage& usage) const {
  const float rate = model_.HitRate(usage.traits(), now_ - usage.last);
  if (usage.tokens <= 1 || tokens_ == 0) return rate;
  return rate * (static_cast<float>(usage.tokens) / static_cast<float>(usage.bytes)) *
         (static_cast<float>(bytes_) / static_cast<float>(tokens_));
}

}  // namespace kvtrie
