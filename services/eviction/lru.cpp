#include "services/eviction/lru.h"

#include <ranges>

namespace kvtrie {

// A writer looks its prefix up first, so just ahead of the parent is as recent as a child may be.
void LruPolicy::Add(EntryId entry, EntryId parent) {
  const auto parent_place = places_.find(parent);
  places_.emplace(entry, order_.insert(parent_place == places_.end() ? order_.end() : parent_place->second, entry));
}

void LruPolicy::Touch(std::span<const EntryId> path) {
  for (const EntryId entry : std::views::reverse(path)) {
    if (const auto place = places_.find(entry); place != places_.end())
      order_.splice(order_.end(), order_, place->second);
  }
}

void LruPolicy::Remove(EntryId entry) {
  if (const auto place = places_.extract(entry)) order_.erase(place.mapped());
}

}  // namespace kvtrie
