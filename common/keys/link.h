#pragma once

#include <array>
#include <cstdint>
#include <cstring>

namespace kvtrie {

// The key of one prefix under one root. A full link ends on a multiple of kLinkTokens; a short one ends between two.
using Link = std::array<uint8_t, 16>;

struct LinkHash {
  size_t operator()(const Link& link) const noexcept {
    std::array<uint64_t, 2> halves{};
    std::memcpy(halves.data(), link.data(), link.size());
    return halves[0] ^ halves[1];
  }
};

}  // namespace kvtrie
