#include "client/extensions/near_duplicates/anchors.h"

#include <algorithm>
#include <bit>

#include "common/keys/sha256.h"

namespace kvtrie::near {
namespace {

// For the reaches that end at every `stride`-th token, counted back from the end of the range.
std::vector<Anchor> AnchorsOf(const KeyChain& keys, TokenRange range, uint32_t stride) {
  const auto phrase = [&keys](uint32_t end) { return keys.tokens().subspan(end - kAnchorTokens, kAnchorTokens); };
  const auto first_in_reach = [](uint32_t end) {
    return std::max(end + 1, kAnchorReach + kAnchorTokens) - kAnchorReach;
  };
  const uint32_t first = first_in_reach(range.begin + 1);
  std::vector<uint64_t> hashes;
  for (uint32_t end = first; end <= range.end; ++end) hashes.push_back(HashOf(phrase(end)));

  std::vector<Anchor> anchors;
  for (uint32_t back = 0; back < range.size() && range.end - back >= kAnchorTokens; back += stride) {
    const auto reach = hashes.begin() + (first_in_reach(range.end - back) - first);
    const uint32_t end = first + static_cast<uint32_t>(std::min_element(reach, hashes.end() - back) - hashes.begin());
    if (!anchors.empty() && anchors.back().end == end) continue;
    const Digest digest = Sha256().Add(AsBytes("kvtrie anchor 1")).Add(keys.At(0)).Add(BytesOf(phrase(end))).Finish();
    anchors.push_back({end, FieldReader(digest).Read<Link>()});
  }
  std::ranges::reverse(anchors);
  return anchors;
}

}  // namespace

uint64_t HashOf(std::span<const Token> phrase) {
  uint64_t hash = 0;
  for (const Token id : phrase) hash = std::rotl((hash + id + 1) * 0x9E3779B97F4A7C15, 32);
  return hash * 0xFF51AFD7ED558CCD;
}

std::vector<Anchor> AnchorsToPost(const KeyChain& keys, TokenRange segment) {
  return AnchorsOf(keys, segment, kAnchorReach);
}

std::vector<Anchor> AnchorsToSeek(const KeyChain& keys, TokenRange range) { return AnchorsOf(keys, range, 1); }

}  // namespace kvtrie::near
