#pragma once

#include <cstdint>

namespace kvtrie {

// A node's name for one segment or profile. Later entries have larger ids, and zero names none.
using EntryId = uint64_t;

inline constexpr EntryId kNoEntry = 0;

// A node's first id is the time in microseconds times this, and no entry takes more ids. So none is ever used twice.
inline constexpr EntryId kIdsOfEntry = 64;

}  // namespace kvtrie
