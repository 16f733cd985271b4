#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "services/eviction/evictable.h"

namespace kvtrie {

// The latest lookups, kept so that each can be applied again with its merged stamp. The oldest are forgotten first.
class RecentVisits {
 public:
  struct Stop {
    EntryId entry = kNoEntry;
    SegmentName name = 0;
    Usage before;
  };

  struct Visit {
    Tick tick = 0;
    double part = 0;   // Of the prompt's tokens, that lie here.
    int64_t lead = 0;  // As it was scored.
    std::vector<Stop> stops;
  };

  explicit RecentVisits(uint64_t bytes) : limit_(bytes) {}

  // Returns its name, which is never zero.
  uint64_t Add(Visit visit);

  // Empty if it has been taken or forgotten.
  std::optional<Visit> Take(uint64_t name);

  // Says that a segment which a lookup named at that tick has been stored since.
  void Stored(Tick tick, SegmentName name, EntryId entry);

 private:
  static constexpr size_t kMostVisits = 4096;

  static uint64_t BytesOf(const Visit& visit) { return sizeof(Visit) + visit.stops.size() * sizeof(Stop); }

  const uint64_t limit_;
  uint64_t bytes_ = 0;
  uint64_t first_ = 1;
  std::deque<Visit> visits_;
};

}  // namespace kvtrie
