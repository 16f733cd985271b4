// Encryption at rest.
#pragma once

#include <filesystem>
#include <memory>

#include "common/base/result.h"
#include "common/frame/checksum.h"

struct evp_cipher_ctx_st;

namespace kvtrie {

class DiskKey {
 public:
  // The file holds 64 hexadecimal digits.
  static Result<DiskKey> Load(const std::filesystem::path& file);

  // HMAC-SHA-256. It throws std::bad_alloc if OpenSSL fails.
  [[nodiscard]] Digest Derive(ByteSpan purpose) const;

 private:
  Digest key_{};
};

// AES-256-GCM over one message, piece by piece. Each message has a key of its own, so its IV is zeros.
class Cipher {
 public:
  enum class Way : uint8_t { kDecrypt, kEncrypt };

  Cipher(const Digest& key, Way way);

  // `to` may be where `from` lies.
  void Apply(ByteSpan from, uint8_t* to);

  // One of these ends it. kUnavailable is a failure of OpenSSL.
  Result<Checksum> Tag();
  Status Check(Checksum tag);

 private:
  struct Free {
    void operator()(evp_cipher_ctx_st* context) const;
  };

  std::unique_ptr<evp_cipher_ctx_st, Free> context_;
  bool works_ = false;
};

}  // namespace kvtrie
