// A similarity record describes a segment that is stored in full, for later writers to code against.
//
// It is an object that is named by its hash. Each of the segment's MinHash keys is a group with an object of that name,
// so one lookup lists the newest records that have a phrase.
#pragma once

#include <vector>

#include "client/extensions/near_duplicates/min_hash.h"
#include "client/write/segment_write.h"

namespace kvtrie::near {

// Fewer shared tokens are not worth a similarity record, or the fetch of a base.
inline constexpr uint32_t kFewestSharedTokens = 32;

struct SimilarityRecord {
  Digest profile{};  // All zeros for none.
  Link parent{};     // Ends where the segment begins.
  Link last{};
  Bytes address;
  uint32_t begin = 0;
  std::vector<Token> ids;

  [[nodiscard]] TokenRange range() const { return {begin, begin + static_cast<uint32_t>(ids.size())}; }

  // It fails unless the bytes have this name, and their address is sound.
  static Result<SimilarityRecord> Parse(ByteSpan bytes, const Link& name);
};

BlockPath SimilarityRecordPath(const Link& name);
BlockPath MinHashPath(const Link& min_hash, const Link& name);
BlockPath SimilarityRecordsAt(const Link& min_hash);

// The segment's similarity record and then its MinHash keys, with no targets yet.
std::vector<SegmentWrite> PackSimilarityRecord(const KeyChain& keys, const SegmentKey& segment);

}  // namespace kvtrie::near
