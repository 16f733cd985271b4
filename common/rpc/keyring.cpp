#include "common/rpc/keyring.h"

#include <openssl/err.h>
#include <openssl/pem.h>

#include <algorithm>

#include "common/base/text_file.h"

namespace kvtrie {
namespace {

template <typename T>
using OpenSslPointer = std::unique_ptr<T, void (*)(T*)>;

// Null if the text has none. An encrypted key must not make it ask for a password.
template <typename T>
OpenSslPointer<T> ParsePem(const std::string& text, T* (*read)(BIO*, T**, pem_password_cb*, void*), void (*free)(T*)) {
  const OpenSslPointer<BIO> source(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_vfree);
  OpenSslPointer<T> parsed(read(source.get(), nullptr, [](char*, int, int, void*) { return -1; }, nullptr), free);
  ERR_clear_error();
  return parsed;
}

Status ReadInto(const std::filesystem::path& path, std::string& text) {
  Result<std::string> read = ReadTextFile(path);
  KVTRIE_RETURN_IF_ERROR(read.status());
  text = *std::move(read);
  return {};
}

Status ReadIdentity(const Credentials& files, Keyring::Keys& keys) {
  KVTRIE_RETURN_IF_ERROR(ReadInto(files.tls_cert, keys.cert));
  KVTRIE_RETURN_IF_ERROR(ReadInto(files.tls_key, keys.key));
  const auto cert = ParsePem(keys.cert, PEM_read_bio_X509, X509_free);
  if (!cert) return Invalid(files.tls_cert.string(), " holds no certificate in PEM");
  const auto key = ParsePem(keys.key, PEM_read_bio_PrivateKey, EVP_PKEY_free);
  if (!key) return Invalid(files.tls_key.string(), " holds no unencrypted private key in PEM");
  if (X509_check_private_key(cert.get(), key.get()) != 1) {
    ERR_clear_error();
    return Invalid(files.tls_key.string(), " is not the key of ", files.tls_cert.string());
  }
  if (std::tm end{}; ASN1_TIME_to_tm(X509_get0_notAfter(cert.get()), &end) == 1) {
    keys.expires = WallTime(std::chrono::seconds(timegm(&end)));
  }
  return {};
}

Result<Keyring::Keys> ReadKeys(const Credentials& files) {
  Keyring::Keys keys;
  KVTRIE_RETURN_IF_ERROR(ReadInto(files.tls_ca, keys.ca));
  if (!ParsePem(keys.ca, PEM_read_bio_X509, X509_free)) {
    return Invalid(files.tls_ca.string(), " holds no certificate in PEM");
  }
  if (!files.tls_cert.empty()) KVTRIE_RETURN_IF_ERROR(ReadIdentity(files, keys));
  if (files.token_file.empty()) return keys;
  const Result<std::string> token = ReadToken(files.token_file);
  KVTRIE_RETURN_IF_ERROR(token.status());
  keys.token = *token;
  return keys;
}

}  // namespace

Result<std::string> ReadToken(const std::filesystem::path& path) {
  constexpr size_t kShortest = 16;
  constexpr size_t kLongest = 4096;
  const Result<std::string> text = ReadTextFile(path);
  KVTRIE_RETURN_IF_ERROR(text.status());
  std::istringstream words(*text);
  std::string token;
  std::string more;
  words >> token >> more;
  const bool plain = std::ranges::all_of(token, [](char letter) { return letter > ' ' && letter < '\x7F'; });
  if (plain && more.empty() && token.size() >= kShortest && token.size() <= kLongest) return token;
  return Invalid(path.string(), " must hold one token of ", kShortest, " to ", kLongest,
                 " ASCII letters, digits and signs");
}

Result<std::shared_ptr<Keyring>> Keyring::Open(const Credentials& credentials) {
  if (credentials == Credentials()) return {nullptr};
  if (credentials.tls_ca.empty()) {
    return Invalid(
        "a certificate, a server name or a token needs TLS: give the CA that signed the nodes' certificates");
  }
  if (credentials.tls_cert.empty() != credentials.tls_key.empty()) {
    return Invalid("a TLS certificate and its key must be given together");
  }
  Result<Keys> keys = ReadKeys(credentials);
  KVTRIE_RETURN_IF_ERROR(keys.status());
  return std::make_shared<Keyring>(credentials, *std::move(keys));
}

Keyring::Keys Keyring::Current() {
  const MutexLock lock(mutex_);
  if (!Passed(fresh_until_)) return keys_;
  Result<Keys> keys = ReadKeys(credentials_);
  error_ = keys.status();
  if (keys.ok()) keys_ = *std::move(keys);
  fresh_until_ = After(std::chrono::milliseconds(250));
  return keys_;
}

}  // namespace kvtrie
