#include "common/keys/sha256.h"

// The newer interface allocates for every digest, which takes longer than hashing a link.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>

#include <cstring>

namespace kvtrie {

Sha256::Sha256() : state_(std::make_unique<SHA256_CTX>()) { SHA256_Init(state_.get()); }

Sha256::~Sha256() = default;

Sha256& Sha256::Add(ByteSpan bytes) {
  SHA256_Update(state_.get(), bytes.data(), bytes.size());
  return *this;
}

Digest Sha256::Finish() {
  Digest digest{};
  SHA256_Final(digest.data(), state_.get());
  SHA256_Init(state_.get());
  return digest;
}

// Whole blocks leave nothing in the state but its words and a length, which only Finish reads.
void Sha256::OfPadded(ByteSpan padded, std::array<uint8_t, 16>& start) {
  const auto initial = std::to_array(state_->h);
  Add(padded);
  std::array<uint32_t, 4> words{};
  for (size_t index = 0; index < words.size(); ++index) words[index] = __builtin_bswap32(state_->h[index]);
  std::memcpy(start.data(), words.data(), start.size());
  std::memcpy(state_->h, initial.data(), sizeof(initial));
  state_->Nl = 0;
}

}  // namespace kvtrie
