#include "services/eviction/lru.h"

#include <ranges>
#include <utility>

namespace kvtrie {
namespace {

bool IsInRing(const Evictable* entry) { return entry != nullptr && std::holds_alternative<LruState>(entry->state); }
LruState& PlaceOf(Evictable& entry) { return std::get<LruState>(entry.state); }

void InsertBefore(Evictable& newer, Evictable& entry) {
  Evictable* const older = std::exchange(PlaceOf(newer).older, &entry);
  PlaceOf(*older).newer = &entry;
  entry.state = LruState{older, &newer};
}

}  // namespace

// A writer looks its prefix up first, so just ahead of the parent is as recent as a child may be.
void LruPolicy::Add(Evictable& entry, const Newcomer& newcomer) {
  Evictable* const parent = find_(newcomer.parent);
  Evictable& end = newcomer.reloaded ? end_of_reloaded_ : end_;
  InsertBefore(IsInRing(parent) ? *parent : end, entry);
}

std::optional<ProposedStamp> LruPolicy::Observe(const Visit& visit) {
  for (const Visit::Stop& stop : std::views::reverse(visit.stops)) Use(stop.entry);
  return std::nullopt;
}

void LruPolicy::Touch(std::span<Evictable* const> path) {
  for (Evictable* const entry : std::views::reverse(path)) Use(entry);
}

void LruPolicy::Use(Evictable* entry) {
  if (!IsInRing(entry)) return;
  Remove(*entry);
  InsertBefore(end_, *entry);
}

void LruPolicy::Remove(Evictable& entry) {
  if (!IsInRing(&entry)) return;
  const auto [older, newer] = PlaceOf(entry);
  PlaceOf(*older).newer = newer;
  PlaceOf(*newer).older = older;
  entry.state = {};
}

Evictable* LruPolicy::Victim(EntryId /*spared*/) {
  Evictable* oldest = PlaceOf(end_).newer;
  if (oldest == &end_of_reloaded_) oldest = PlaceOf(*oldest).newer;
  return oldest == &end_ ? nullptr : oldest;
}

}  // namespace kvtrie
