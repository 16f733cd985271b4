#include "services/eviction/lru.h"

#include <algorithm>
#include <ranges>
#include <vector>

namespace kvtrie {

// A writer looks its prefix up first, so just ahead of the parent is as recent as a child may be.
void LruPolicy::Add(const Newcomer& newcomer) {
  const EntryId entry = newcomer.entry;
  const auto* parent_place = places_.Find(newcomer.parent);
  const auto place = order_.insert(parent_place == nullptr ? order_.end() : *parent_place, entry);
  places_[entry] = place;
}

void LruPolicy::Observe(const Visit& visit) {
  std::vector<EntryId> path(visit.stops.size());
  std::ranges::transform(visit.stops, path.begin(), &Visit::Stop::entry);
  Touch(path);
}

// In stages, so that the waits for main memory overlap.
void LruPolicy::Touch(std::span<const EntryId> path) {
  for (const EntryId entry : path) places_.Prefetch(entry);
  std::vector<std::list<EntryId>::iterator> places;
  places.reserve(path.size());
  for (const EntryId entry : std::views::reverse(path)) {
    if (const auto* place = places_.Find(entry)) __builtin_prefetch(&*places.emplace_back(*place));
  }
  for (const auto place : places) order_.splice(order_.end(), order_, place);
}

void LruPolicy::Remove(EntryId entry) {
  if (const auto* place = places_.Find(entry)) order_.erase(*place);
  places_.Erase(entry);
}

}  // namespace kvtrie
