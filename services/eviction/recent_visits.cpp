#include "services/eviction/recent_visits.h"

#include <algorithm>
#include <utility>

namespace kvtrie {

uint64_t RecentVisits::Add(Visit visit) {
  bytes_ += BytesOf(visit);
  for (; !visits_.empty() && (bytes_ > limit_ || visits_.size() == kMostVisits); visits_.pop_front(), ++first_)
    bytes_ -= BytesOf(visits_.front());
  visits_.push_back(std::move(visit));
  return first_ + visits_.size() - 1;
}

std::optional<RecentVisits::Visit> RecentVisits::Take(uint64_t name) {
  if (name - first_ >= visits_.size() || visits_[name - first_].stops.empty()) return std::nullopt;
  Visit& kept = visits_[name - first_];
  bytes_ -= kept.stops.size() * sizeof(Stop);
  return std::exchange(kept, {.tick = kept.tick});
}

void RecentVisits::Stored(Tick tick, SegmentName name, EntryId entry) {
  for (Visit& visit : std::ranges::equal_range(visits_, tick, {}, &Visit::tick)) {
    if (const auto stop = std::ranges::find(visit.stops, name, &Stop::name); stop != visit.stops.end())
      stop->entry = entry;
  }
}

}  // namespace kvtrie
