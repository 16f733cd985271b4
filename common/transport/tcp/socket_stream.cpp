#include "common/transport/tcp/socket_stream.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/uio.h>

#include "common/base/copy.h"
#include "common/transport/packet.h"

namespace kvtrie {
namespace {

void SetSocketOption(const Descriptor& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof(value));
}

class SocketStream final : public ByteStream {
 public:
  explicit SocketStream(Descriptor socket) : socket_(std::move(socket)) {}

  // A forked child may have the descriptor too, and then closing it would tell the other end nothing.
  ~SocketStream() override {
    loop_->Unwatch(socket_.get());
    shutdown(socket_.get(), SHUT_RDWR);
  }

  Status Start() {
    // What waits in the kernel can no longer be cancelled, and falls out of the CPU's cache.
    SetSocketOption(socket_, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 256 * 1024);
    return loop_->Watch(socket_.get(), [this] { Ready(); });
  }

  Result<size_t> Write(std::span<const ByteSpan> pieces) override {
    std::vector<iovec> vectors;
    vectors.reserve(pieces.size());
    for (const ByteSpan piece : pieces) vectors.push_back({const_cast<uint8_t*>(piece.data()), piece.size()});
    const msghdr message = {.msg_iov = vectors.data(), .msg_iovlen = vectors.size()};
    const ssize_t sent = sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
    if (sent >= 0) return static_cast<size_t>(sent);
    return errno == EAGAIN ? Result<size_t>(0) : SystemError("send");
  }

  // Each call to the kernel also brings the next packet's head, and with it a few small packets.
  Result<size_t> Read(std::span<uint8_t> into) override {
    if (!unread_.empty()) {
      const ByteSpan taken = unread_.first(std::min(into.size(), unread_.size()));
      CopyBytes(taken, into.data());
      unread_ = unread_.subspan(taken.size());
      return taken.size();
    }
    const std::array<iovec, 2> vectors = {{{into.data(), into.size()}, {ahead_.data(), ahead_.size()}}};
    const ssize_t got = readv(socket_.get(), vectors.data(), reads_ahead_ ? 2 : 1);
    if (got < 0) return errno == EAGAIN ? Result<size_t>(0) : SystemError("receive");
    if (got == 0) return Error(Code::kUnavailable, "the other end has closed the connection");
    const size_t own = std::min(static_cast<size_t>(got), into.size());
    unread_ = ByteSpan(ahead_).first(static_cast<size_t>(got) - own);
    return own;
  }

  void DisableReadAhead() override { reads_ahead_ = false; }
  [[nodiscard]] size_t write_bytes() const override { return kLargePacketBytes; }
  [[nodiscard]] std::string name() const override { return "tcp"; }

 private:
  EventLoop* loop_ = EventLoop::Current();
  Descriptor socket_;
  std::array<uint8_t, 2048> ahead_{};
  ByteSpan unread_;
  bool reads_ahead_ = true;
};

}  // namespace

void TuneSocket(const Descriptor& socket) {
  SetSocketOption(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  SetSocketOption(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  SetSocketOption(socket, IPPROTO_TCP, TCP_KEEPIDLE, 10);
  SetSocketOption(socket, IPPROTO_TCP, TCP_KEEPINTVL, 5);
  // It also ends a connection that takes no bytes, so it is longer than a node waits for memory.
  SetSocketOption(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, 30'000);
}

Result<std::unique_ptr<ByteStream>> MakeSocketStream(Descriptor socket) {
  auto stream = std::make_unique<SocketStream>(std::move(socket));
  KVTRIE_RETURN_IF_ERROR(stream->Start());
  return std::unique_ptr<ByteStream>(std::move(stream));
}

Result<std::unique_ptr<ByteStream>> ConnectSocket(const Ip& ip, uint16_t port) {
  const sockaddr_storage address = ip.WithPort(port);
  Descriptor own(socket(address.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (own.get() < 0) return SystemError("open a socket");
  TuneSocket(own);
  if (connect(own.get(), reinterpret_cast<const sockaddr*>(&address), ip.socket_bytes()) != 0 && errno != EINPROGRESS)
    return SystemError("connect");
  return MakeSocketStream(std::move(own));
}

}  // namespace kvtrie
