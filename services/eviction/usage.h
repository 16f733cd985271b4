// What is known of the use of one segment, and the traits that its next use is predicted from.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

namespace kvtrie {

// Time is counted in the cluster's requests, so a trace gives the same result at any speed.
using Tick = uint64_t;

// Each trait has a few levels, most of them an octave wide.
enum Trait : uint8_t { kTurns, kAdded, kLength, kGap, kUses, kForks, kRereads, kPlace, kSurprisal, kTraitCount };
inline constexpr uint8_t kTraitLevels = 32;
using Traits = std::array<uint8_t, kTraitCount>;

inline uint8_t Octave(uint64_t value) {
  return static_cast<uint8_t>(std::min<uint64_t>(std::bit_width(value), kTraitLevels - 1));
}

inline uint8_t OneMore(uint8_t count) { return count == UINT8_MAX ? count : count + 1; }

struct Usage {
  static constexpr uint16_t kUnsampled = UINT16_MAX;

  Tick last = 0;
  uint32_t prompt_tokens = 0;  // Of the last request. Zero if no lookup has told of the segment.
  uint32_t bytes = 0;          // Zero until it has been stored.
  uint16_t tokens = 0;         // Likewise.
  uint16_t sample = kUnsampled;

  // These describe the last request.
  uint8_t turns = 0;    // How often its branch had been extended.
  uint8_t added = 0;    // The octave of the blocks that the last extension added.
  uint8_t gap = 0;      // The octave of the time since the request before it. Zero if there was none.
  uint8_t rereads = 0;  // Reads of the same prompt since that extension.

  uint8_t uses = 0;
  uint8_t forks = 0;      // Requests that branched off at or after it.
  uint8_t surprisal = 0;  // One more than the octave of the prefix's, in nats. Zero if no writer gave it.

  bool is_tail : 1 = false;
  bool only_read : 1 = false;   // The last request has not written, yet.
  bool was_read : 1 = false;    // It began with a read, so the writes that follow are its own.
  bool has_sequel : 1 = false;  // A writer that is about to store it will store more after it.
  bool in_lru : 1 = false;      // Its bytes were given to the LruShadow, at `last`.

  [[nodiscard]] Traits traits() const;
};

}  // namespace kvtrie
