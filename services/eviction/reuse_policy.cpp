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

}  // namespace

ReusePolicy::ReusePolicy(uint64_t learning_bytes)
    : model_(learning_bytes / 4), history_(learning_bytes - std::min(learning_bytes, model_.bytes())) {}

void ReusePolicy::Add(const Newcomer& newcomer) {
  Entry& entry = entries_[newcomer.entry] = {.id = newcomer.entry, .name = newcomer.name, .order = ++uses_};
  Entry* parent = Find(newcomer.parent);
  // What no lookup has told of, and what is still to be continued or handed over, stays as long as it would under LRU.
  Tick shelter = shadow_.Lifetime(now_);
  if (History::Memory* memory = history_.Find(newcomer.name)) {
    entry.usage = memory->usage;
    if (parent == nullptr) parent = Find(memory->parent);
    memory->name = 0;
    const bool awaited = entry.usage.has_sequel || (newcomer.hand_off && !entry.usage.only_read);
    // Otherwise its writer's other streams get twice the time that this one took.
    if (!awaited) shelter = std::min(shelter, 2 * (now_ - entry.usage.last) + 1);
  }
  shadow_.Resize(entry.usage, static_cast<uint32_t>(std::clamp<uint64_t>(newcomer.bytes, 1, UINT32_MAX)), now_);
  entry.usage.tokens = static_cast<uint16_t>(newcomer.range.size());
  entry.usage.has_sequel = false;
  entry.sheltered_until = now_ + shelter;
  entry.depth = std::max(newcomer.range.end, parent != nullptr ? parent->depth + 1 : 0);
  bytes_ += entry.usage.bytes;
  tokens_ += entry.usage.tokens;
  List(entry);
  Adopt(entry, parent);
  if (parent != nullptr) parent->sheltered_until = 0;
}

void ReusePolicy::Observe(const Visit& visit) {
  std::vector<Entry*> stored(visit.stops.size());
  std::vector<Usage*> known(visit.stops.size());
  for (const Visit::Stop& stop : visit.stops) entries_.Prefetch(stop.entry);
  for (size_t index = 0; index < known.size(); ++index) {
    stored[index] = Find(visit.stops[index].entry);
    if (stored[index] != nullptr) {
      known[index] = &stored[index]->usage;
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
    if (visit.stops[index].entry != kNoEntry) own_hits += known[index]->tokens;
    lru_hits += shadow_.ChanceOf(*known[index]) * known[index]->tokens;
  }
  const double share = static_cast<double>(known.size() * kBlockTokens) / std::max(visit.tokens, 1U);
  share_ += (std::min(share, 1.0) - share_) / 64;
  // A block that only this policy has kept is of no use unless the other nodes have kept those before it.
  if (own_hits > lru_hits) own_hits = lru_hits + (own_hits - lru_hits) * share_;
  shadow_.Score(own_hits, lru_hits, now_);
}

void ReusePolicy::Record(const Visit& visit, const Turn& turn, std::span<Entry* const> stored) {
  size_t to_write =
      visit.writes ? static_cast<size_t>(std::ranges::count(stored, nullptr)) + (visit.state != 0 ? 1 : 0) : 0;
  Entry* previous = nullptr;
  Usage last;
  for (size_t index = 0; index < stored.size(); ++index) {
    if (Entry* entry = stored[index]) {
      Learn(turn, index, entry->name, entry->usage);
      const bool continued = to_write > 0 && (index + 1 == stored.size() || stored[index + 1] == nullptr);
      Use(*entry, ShelterAfter(visit, *entry, continued));
      // The blocks between the two may have come later than this one, or lie on other nodes.
      if (previous != nullptr && previous->id != entry->parent && Find(entry->parent) == nullptr)
        Adopt(*entry, previous);
      previous = entry;
      last = entry->usage;
    } else {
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
Tick ReusePolicy::ShelterAfter(const Visit& visit, const Entry& entry, bool continued) const {
  return std::max(visit.writes ? entry.sheltered_until : 0, now_ + (continued ? shadow_.Lifetime(now_) : 1));
}

// No lookup names a state that it hits, so a state is judged by the rows that it follows.
void ReusePolicy::RecordState(SegmentName name, const Entry* follows, const Usage& rows) {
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

void ReusePolicy::KeepFor(std::span<const EntryId> path, Tick shelter) {
  for (const EntryId id : path) entries_.Prefetch(id);
  for (const EntryId id : path) {
    Entry* entry = Find(id);
    if (entry == nullptr) continue;
    shadow_.Use(entry->usage, now_);
    Use(*entry, std::max(entry->sheltered_until, now_ + shelter));
  }
}

// Each time for twice as long, so that a pin costs little and a lease changes little.
void ReusePolicy::PassOver(EntryId victim) {
  if (Entry* entry = Find(victim)) Use(*entry, now_ + (now_ - entry->usage.last) + 1);
}

void ReusePolicy::Remove(EntryId id) {
  Entry* entry = Find(id);
  if (entry == nullptr) return;
  Unlist(*entry);
  if (Entry* parent = Find(entry->parent); parent != nullptr && --parent->children == 0) List(*parent);
  bytes_ -= entry->usage.bytes;
  tokens_ -= entry->usage.tokens;
  if (entry->name != 0 && entry->usage.prompt_tokens > 0) Recall(entry->name).usage = entry->usage;
  entries_.Erase(id);
}

EntryId ReusePolicy::Victim(EntryId spared) {
  if (by_order_.empty()) return kNoEntry;
  shadow_.SetCapacity(bytes_);
  const auto first_but_spared = [spared](const auto& leaves) {
    const auto first = leaves.begin();
    return (first->second == spared && leaves.size() > 1 ? std::next(first) : first)->second;
  };
  Entry& oldest = *Find(first_but_spared(by_order_));
  const float margin = Margin();
  if (margin == 0) return oldest.id;
  Review(1);
  if (by_worth_.empty()) return oldest.id;
  if (oldest.worth >= 0) Appraise(oldest);
  // A worth may have risen since it was listed.
  Entry* least = nullptr;
  for (int tries = 0; tries < kAppraisalsAtOnce && (least == nullptr || least->id != first_but_spared(by_worth_));
       ++tries) {
    least = Find(first_but_spared(by_worth_));
    Appraise(*least);
  }
  const bool by_age = least->id == spared || (oldest.worth >= 0 && least->worth > margin * oldest.worth);
  bar_ += (least->worth - bar_) / 64;
  return by_age ? oldest.id : least->id;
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

void ReusePolicy::Use(Entry& entry, Tick sheltered_until) {
  Unlist(entry);
  entry.order = ++uses_;
  entry.sheltered_until = sheltered_until;
  List(entry);
}

void ReusePolicy::Adopt(Entry& child, Entry* parent) {
  if (parent == nullptr || parent->depth >= child.depth) return;
  Unlist(*parent);
  ++parent->children;
  child.parent = parent->id;
}

void ReusePolicy::List(Entry& entry) {
  if (entry.children > 0) return;
  by_order_.emplace(entry.order, entry.id);
  by_shelter_.emplace(entry.sheltered_until, entry.id);
}

void ReusePolicy::Unlist(Entry& entry) {
  if (entry.children > 0) return;
  by_order_.erase({entry.order, entry.id});
  entry.worth < 0 ? by_shelter_.erase({entry.sheltered_until, entry.id}) : by_worth_.erase({entry.worth, entry.id});
  entry.worth = -1;
}

void ReusePolicy::Appraise(Entry& leaf) {
  if (std::exchange(leaf.appraised, static_cast<uint32_t>(now_)) == static_cast<uint32_t>(now_) && leaf.worth >= 0)
    return;
  leaf.worth < 0 ? by_shelter_.erase({leaf.sheltered_until, leaf.id}) : by_worth_.erase({leaf.worth, leaf.id});
  leaf.worth = WorthOf(leaf.usage);
  by_worth_.emplace(leaf.worth, leaf.id);
}

// Worths change with age and with the model, so all leaves take turns.
void ReusePolicy::Review(int leaves) {
  for (int count = 0; count < kAppraisalsAtOnce && !by_shelter_.empty() && by_shelter_.begin()->first <= now_;
       ++count) {
    Appraise(*Find(by_shelter_.begin()->second));
  }
  for (int count = 0; count < leaves && !by_worth_.empty(); ++count) {
    auto next = by_order_.lower_bound({reviewed_ + 1, kNoEntry});
    if (next == by_order_.end()) next = by_order_.begin();
    reviewed_ = next->first;
    if (Entry& leaf = *Find(next->second); leaf.worth >= 0) Appraise(leaf);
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
