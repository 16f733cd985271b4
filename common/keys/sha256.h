#pragma once

#include <array>
#include <memory>

#include "common/base/bytes.h"

struct SHA256state_st;  // NOLINT(readability-identifier-naming): OpenSSL's.

namespace kvtrie {

// An incremental SHA-256.
class Sha256 {
 public:
  Sha256();
  Sha256(const Sha256&) = delete;
  Sha256& operator=(const Sha256&) = delete;
  ~Sha256();

  Sha256& Add(ByteSpan bytes);

  // Returns the digest of what was added, and starts afresh.
  Digest Finish();

  // A message that is padded as the standard asks, so that its bytes can change in place between digests.
  template <size_t kBytes>
  static constexpr std::array<uint8_t, (kBytes + 8) / 64 * 64 + 64> Padded() {
    std::array<uint8_t, (kBytes + 8) / 64 * 64 + 64> padded{};
    padded[kBytes] = 0x80;
    for (size_t byte = 0; byte < 8; ++byte)
      padded[padded.size() - 1 - byte] = static_cast<uint8_t>(8 * kBytes >> 8 * byte);
    return padded;
  }

  // Writes the start of the digest, in two thirds of the time of Add and Finish. Nothing may have been added.
  void OfPadded(ByteSpan padded, std::array<uint8_t, 16>& start);

 private:
  std::unique_ptr<SHA256state_st> state_;
};

}  // namespace kvtrie
