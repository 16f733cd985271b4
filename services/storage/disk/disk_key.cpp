#include "services/storage/disk/disk_key.h"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

#include <algorithm>

#include "common/base/text_file.h"

namespace kvtrie {
namespace {

Status OpenSslFailed() { return Error(Code::kUnavailable, "OpenSSL cannot run AES-256-GCM"); }

}  // namespace

Result<DiskKey> DiskKey::Load(const std::filesystem::path& file) {
  constexpr std::string_view kAdvice = "; make one with `openssl rand -hex 32`";
  const Result<std::string> text = ReadTextFile(file);
  if (!text.ok()) return Invalid("--disk-key: ", text.status().message(), kAdvice);
  const absl::string_view digits = absl::StripAsciiWhitespace(*text);
  DiskKey key;
  if (digits.size() != 2 * key.key_.size() || !std::ranges::all_of(digits, absl::ascii_isxdigit))
    return Invalid("--disk-key: ", file.string(), " does not hold 64 hexadecimal digits", kAdvice);
  std::ranges::copy(AsBytes(absl::HexStringToBytes(digits)), key.key_.begin());
  return key;
}

Digest DiskKey::Derive(ByteSpan purpose) const {
  Digest derived{};
  if (HMAC(EVP_sha256(), key_.data(), sizeof(key_), purpose.data(), purpose.size(), derived.data(), nullptr) == nullptr)
    throw std::bad_alloc();
  return derived;
}

void Cipher::Free::operator()(evp_cipher_ctx_st* context) const { EVP_CIPHER_CTX_free(context); }

Cipher::Cipher(const Digest& key, Way way) : context_(EVP_CIPHER_CTX_new()) {
  const std::array<uint8_t, 12> iv{};
  works_ = context_ && EVP_CipherInit_ex(context_.get(), EVP_aes_256_gcm(), nullptr, key.data(), iv.data(),
                                         way == Way::kEncrypt ? 1 : 0) == 1;
}

void Cipher::Apply(ByteSpan from, uint8_t* to) {
  int done = 0;
  works_ = works_ && (from.empty() ||
                      EVP_CipherUpdate(context_.get(), to, &done, from.data(), static_cast<int>(from.size())) == 1);
  if (!works_) std::fill_n(to, from.size(), 0);
}

Result<Checksum> Cipher::Tag() {
  Checksum tag{};
  int done = 0;
  if (works_ && EVP_CipherFinal_ex(context_.get(), nullptr, &done) == 1 &&
      EVP_CIPHER_CTX_ctrl(context_.get(), EVP_CTRL_AEAD_GET_TAG, sizeof(tag), tag.data()) == 1)
    return tag;
  return OpenSslFailed();
}

Status Cipher::Check(Checksum tag) {
  int done = 0;
  if (!works_ || EVP_CIPHER_CTX_ctrl(context_.get(), EVP_CTRL_AEAD_SET_TAG, sizeof(tag), tag.data()) != 1)
    return OpenSslFailed();
  if (EVP_CipherFinal_ex(context_.get(), nullptr, &done) == 1) return {};
  return Damaged("a blob on disk does not match its checksum");
}

}  // namespace kvtrie
