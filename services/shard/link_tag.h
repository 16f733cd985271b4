#pragma once

#include <array>
#include <bit>

#include "common/keys/link.h"

namespace kvtrie {

// The 48 bits of a link that the index keeps. Two links that share them cost a miss at worst, since a reader compares
// the whole links in each frame with its own.
using LinkTag = std::array<uint16_t, 3>;

inline LinkTag TagOfLink(const Link& link) {
  const auto halves = std::bit_cast<std::array<uint64_t, 2>>(link);
  const uint64_t mixed = (halves[0] * 0x9E3779B97F4A7C15 + halves[1]) * 0xBF58476D1CE4E5B9;
  return {static_cast<uint16_t>(mixed >> 16), static_cast<uint16_t>(mixed >> 32), static_cast<uint16_t>(mixed >> 48)};
}

inline uint64_t NumberOf(const LinkTag& tag) { return tag[0] | uint64_t{tag[1]} << 16 | uint64_t{tag[2]} << 32; }

}  // namespace kvtrie
