#pragma once

#include <cstdint>

namespace kvtrie {

// A node's name for one segment or profile. Later entries have larger ids, and zero names none.
using EntryId = uint64_t;

inline constexpr EntryId kNoEntry = 0;

}  // namespace kvtrie
