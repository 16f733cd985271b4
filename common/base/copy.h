#pragma once

#include <cstring>

#include "common/base/bytes.h"

namespace kvtrie {

// g++ 12 makes a loop over single bytes of std::ranges::copy.
inline void CopyBytes(ByteSpan from, uint8_t* to) {
  if (!from.empty()) std::memcpy(to, from.data(), from.size());
}

// It has a plain name and a file of its own, so that a test can count its calls.
extern "C" void KvtrieCopyPastCache(const uint8_t* source, size_t bytes, uint8_t* to);

// For a destination that is not read soon. A large copy neither loads its lines first, nor displaces others.
inline void CopyPastCache(ByteSpan from, uint8_t* to) { KvtrieCopyPastCache(from.data(), from.size(), to); }

}  // namespace kvtrie
