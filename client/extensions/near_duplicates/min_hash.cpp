#include "client/extensions/near_duplicates/min_hash.h"

#include <algorithm>
#include <bit>

#include "common/keys/sha256.h"

namespace kvtrie::near {
namespace {

// For the reaches that end at every `stride`-th token, counted back from the end of the range.
std::vector<MinHashKey> MinHashesOf(const KeyChain& keys, TokenRange range, uint32_t stride) {
  const auto phrase = [&keys](uint32_t end) { return keys.tokens().subspan(end - kMinHashTokens, kMinHashTokens); };
  const auto first_in_reach = [](uint32_t end) {
    return std::max(end + 1, kMinHashReach + kMinHashTokens) - kMinHashReach;
  };
  const uint32_t first = first_in_reach(range.begin + 1);
  std::vector<uint64_t> hashes;
  for (uint32_t end = first; end <= range.end; ++end) hashes.push_back(HashOf(phrase(end)));

  std::vector<MinHashKey> min_hashes;
  for (uint32_t back = 0; back < range.size() && range.end - back >= kMinHashTokens; back += stride) {
    const auto reach = hashes.begin() + (first_in_reach(range.end - back) - first);
    const uint32_t end = first + static_cast<uint32_t>(std::min_element(reach, hashes.end() - back) - hashes.begin());
    if (!min_hashes.empty() && min_hashes.back().end == end) continue;
    const Digest digest = Sha256().Add(AsBytes("kvtrie anchor 1")).Add(keys.At(0)).Add(BytesOf(phrase(end))).Finish();
    min_hashes.push_back({end, FieldReader(digest).Read<Link>()});
  }
  std::ranges::reverse(min_hashes);
  return min_hashes;
}

}  // namespace

uint64_t HashOf(std::span<const Token> phrase) {
  uint64_t hash = 0;
  for (const Token id : phrase) hash = std::rotl((hash + id + 1) * 0x9E3779B97F4A7C15, 32);
  return hash * 0xFF51AFD7ED558CCD;
}

std::vector<MinHashKey> MinHashesToPost(const KeyChain& keys, TokenRange segment) {
  return MinHashesOf(keys, segment, kMinHashReach);
}

std::vector<MinHashKey> MinHashesToSeek(const KeyChain& keys, TokenRange range) { return MinHashesOf(keys, range, 1); }

}  // namespace kvtrie::near
