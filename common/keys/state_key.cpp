#include "common/keys/state_key.h"

#include <algorithm>

#include "common/keys/sha256.h"

namespace kvtrie {

KeyChain StateKey(const KeyChain& keys, std::string_view format, uint32_t length) {
  const Link before = keys.At((length - 1) / kLinkTokens * kLinkTokens);
  const Digest root = Sha256().Add(AsBytes("kvtrie state 1")).Add(before).Add(AsBytes(format)).Finish();
  Media prefix = {.range = kObjectRange};
  std::ranges::copy(keys.At(length), prefix.digest.begin());
  return *KeyChain::Make(root, {length}, {prefix});
}

BlockPath StatesAfter(const KeyChain& keys, std::string_view format, uint32_t begin) {
  return ObjectKey::ListingOf(StateKey(keys, format, begin + 1).At(0));
}

}  // namespace kvtrie
