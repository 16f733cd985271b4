// What a policy keeps about an entry. It lies inside the entry, so that a lookup finds both at once.
#pragma once

#include <functional>
#include <variant>

#include "services/entry_id.h"
#include "services/eviction/usage.h"

namespace kvtrie {

// A hash that stands for a segment's tokens, whether or not it is stored. Zero names none.
using SegmentName = uint64_t;

struct Evictable;

struct LruState {
  Evictable* older = nullptr;
  Evictable* newer = nullptr;
};

struct ReuseState {
  EntryId parent = kNoEntry;
  SegmentName name = 0;
  uint64_t order = 0;  // Of its last use, among all entries.
  Tick sheltered_until = 0;
  [[no_unique_address]] Usage usage;
  uint32_t children = 0;
  uint32_t depth : 23 = 0;     // Above its parent's, which rules out a cycle.
  uint32_t appraised : 9 = 0;  // The low bits of the tick.
  float worth = -1;            // Negative unless it is listed by that.
};

// It must stay where it is while a policy holds it.
struct Evictable {
  EntryId id = kNoEntry;
  std::variant<std::monostate, LruState, ReuseState> state;  // The first while no policy holds it.
};

// Null for an id that names none of the policy's entries.
using EvictableFinder = std::function<Evictable*(EntryId)>;

}  // namespace kvtrie
