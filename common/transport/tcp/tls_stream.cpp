#include "common/transport/tcp/tls_stream.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include "common/base/copy.h"
#include "common/buffer/buffer_pool.h"

namespace kvtrie {
namespace {

// Records have 16 KiB. Many go to the kernel at once, and come from it at once.
constexpr size_t kRecordsBytes = size_t{256} * 1024;
constexpr size_t kReadAheadBytes = size_t{128} * 1024;

class TlsStream final : public ByteStream {
 public:
  TlsStream(std::unique_ptr<ByteStream> plain, const Secret& key) : plain_(std::move(plain)), key_(key) {
    plain_->DisableReadAhead();
    plain_->OnReady([this] {
      SendRecords();
      std::ignore = Handshake();  // Here, since both directions wait for its end.
      Ready();
    });
  }

  Status Start(Side side) {
    static SSL_CTX* const context = NewContext();
    static BIO_METHOD* const method = NewMethod();
    if (context != nullptr && method != nullptr) ssl_.reset(SSL_new(context));
    BIO* const bio = ssl_ ? BIO_new(method) : nullptr;
    if (bio == nullptr) return Failure();
    BIO_set_data(bio, this);
    BIO_set_init(bio, 1);
    SSL_set_bio(ssl_.get(), bio, bio);
    SSL_set_app_data(ssl_.get(), this);
    if (side == Side::kNode) {
      SSL_set_accept_state(ssl_.get());
    } else {
      // It trusts no authority, so a server that shows a certificate in place of the key fails.
      SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER, nullptr);
      SSL_set_connect_state(ssl_.get());
    }
    return {};
  }

  Result<size_t> Write(std::span<const ByteSpan> pieces) override {
    const Result<bool> ready = Handshake();
    KVTRIE_RETURN_IF_ERROR(ready.status());
    if (!*ready || !records_.empty()) return size_t{0};
    size_t taken = 0;
    for (ByteSpan piece : pieces) {
      piece = piece.first(std::min(piece.size(), kRecordsBytes - taken));
      if (!piece.empty() && SSL_write(ssl_.get(), piece.data(), static_cast<int>(piece.size())) <= 0) return Failure();
      taken += piece.size();
    }
    SendRecords();
    return status_.ok() ? Result<size_t>(taken) : status_;
  }

  Result<size_t> Read(std::span<uint8_t> into) override {
    const Result<bool> ready = Handshake();
    KVTRIE_RETURN_IF_ERROR(ready.status());
    size_t got = 0;
    if (!*ready || SSL_read_ex(ssl_.get(), into.data(), into.size(), &got) == 1) return got;
    return SSL_get_error(ssl_.get(), 0) == SSL_ERROR_WANT_READ ? Result<size_t>(0) : Failure();
  }

  [[nodiscard]] size_t write_bytes() const override { return plain_->write_bytes(); }
  [[nodiscard]] std::string name() const override { return plain_->name(); }

 private:
  static unsigned GiveKey(SSL* ssl, unsigned char* key, unsigned room) {
    if (room < sizeof(Secret)) return 0;
    CopyBytes(static_cast<TlsStream*>(SSL_get_app_data(ssl))->key_, key);
    return sizeof(Secret);
  }

  static SSL_CTX* NewContext() {
    SSL_CTX* const context = SSL_CTX_new(TLS_method());
    if (context == nullptr || SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
        SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") != 1) {
      return nullptr;
    }
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_read_ahead(context, 1);
    SSL_CTX_set_default_read_buffer_len(context, kReadAheadBytes);
    SSL_CTX_set_psk_server_callback(context, [](SSL* ssl, const char* /*identity*/, unsigned char* key, unsigned room) {
      return GiveKey(ssl, key, room);
    });
    SSL_CTX_set_psk_client_callback(context, [](SSL* ssl, const char* /*hint*/, char* identity, unsigned /*longest*/,
                                                unsigned char* key, unsigned room) {
      std::memcpy(identity, "ticket", sizeof("ticket"));
      return GiveKey(ssl, key, room);
    });
    return context;
  }

  static BIO_METHOD* NewMethod() {
    BIO_METHOD* const method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "kvtrie");
    if (method == nullptr) return nullptr;
    BIO_meth_set_write(method, [](BIO* bio, const char* bytes, int size) {
      Bytes& records = static_cast<TlsStream*>(BIO_get_data(bio))->records_;
      if (records.capacity() == 0) records = TakeBuffer(kRecordsBytes + 4096);
      AppendBytes(records, AsBytes({bytes, static_cast<size_t>(size)}));
      return size;
    });
    BIO_meth_set_read(method, [](BIO* bio, char* bytes, int size) {
      TlsStream& self = *static_cast<TlsStream*>(BIO_get_data(bio));
      const Result<size_t> got = self.plain_->Read({reinterpret_cast<uint8_t*>(bytes), static_cast<size_t>(size)});
      BIO_clear_retry_flags(bio);
      if (got.ok() && *got > 0) return static_cast<int>(*got);
      if (got.ok()) BIO_set_retry_read(bio);
      if (self.status_.ok()) self.status_ = got.status();
      return -1;
    });
    BIO_meth_set_ctrl(method, [](BIO* /*bio*/, int command, auto number, void* /*pointer*/) -> decltype(number) {
      return command == BIO_CTRL_FLUSH ? 1 : 0;
    });
    return method;
  }

  // Whether it has ended.
  Result<bool> Handshake() {
    KVTRIE_RETURN_IF_ERROR(status_);
    ERR_clear_error();  // SSL_get_error would take another library's leftovers for ours.
    if (established_) return true;
    const int outcome = SSL_do_handshake(ssl_.get());
    if (outcome != 1 && SSL_get_error(ssl_.get(), outcome) != SSL_ERROR_WANT_READ) return Failure();
    SendRecords();
    if (outcome != 1) return false;
    if (SSL_session_reused(ssl_.get()) != 1)
      return status_ = Error(Code::kUnavailable, "the other end lacks the ticket");
    established_ = true;
    return true;
  }

  void SendRecords() {
    while (status_.ok() && sent_ < records_.size()) {
      const std::array rest = {ByteSpan(records_).subspan(sent_)};
      const Result<size_t> taken = plain_->Write(rest);
      status_ = taken.status();
      if (!taken.ok() || *taken == 0) return;
      sent_ += *taken;
    }
    if (std::exchange(sent_, 0) > 0) ShareBuffer(std::exchange(records_, {}));
  }

  Status Failure() {
    const char* const reason = ERR_reason_error_string(ERR_peek_error());
    ERR_clear_error();
    if (status_.ok()) status_ = Error(Code::kUnavailable, "TLS failed: ", reason != nullptr ? reason : "it was closed");
    return status_;
  }

  std::unique_ptr<ByteStream> plain_;
  const Secret key_;
  Status status_;
  bool established_ = false;
  Bytes records_;  // Encrypted, and not yet taken by the socket.
  size_t sent_ = 0;
  std::unique_ptr<SSL, decltype(&SSL_free)> ssl_{nullptr, SSL_free};
};

}  // namespace

Result<std::unique_ptr<ByteStream>> MakeTlsStream(std::unique_ptr<ByteStream> plain, const Secret& key, Side side) {
  auto stream = std::make_unique<TlsStream>(std::move(plain), key);
  KVTRIE_RETURN_IF_ERROR(stream->Start(side));
  return std::unique_ptr<ByteStream>(std::move(stream));
}

}  // namespace kvtrie
