#pragma once

#include <array>

#include "common/base/bytes.h"

namespace kvtrie {

// An XXH3-128, low half first.
using Checksum = std::array<uint64_t, 2>;

Checksum ChecksumOf(ByteSpan bytes);

}  // namespace kvtrie
