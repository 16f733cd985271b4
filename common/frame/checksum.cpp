#include "common/frame/checksum.h"

#include <xxhash.h>

namespace kvtrie {

Checksum ChecksumOf(ByteSpan bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.low64, hash.high64};
}

}  // namespace kvtrie
