#include "common/transport/ring_stream.h"

#include "common/base/copy.h"

namespace kvtrie {

RingStream::RingStream(std::unique_ptr<ByteStream> socket, std::span<uint8_t> memory, RingShape shape, Side side)
    : socket_(std::move(socket)),
      side_(side),
      out_(memory.first(RingShape::kSlots * shape.to_node)),
      in_(memory.subspan(out_.size())) {
  if (side == Side::kNode) std::swap(out_, in_);
  socket_->OnReady([this] {
    DrainSocket();
    Ready();
  });
  DrainSocket();
}

void RingStream::DrainSocket() {
  for (std::array<uint8_t, 64> pokes{}; socket_status_.ok();) {
    const Result<size_t> got = socket_->Read(pokes);
    socket_status_ = got.status();
    if (got.ok() && *got == 0) return;
  }
}

// If the socket is full, the other end has bytes to wake it already.
void RingStream::WakePeer() {
  const std::array poke = {AsBytes("!")};
  if (socket_status_.ok()) std::ignore = socket_->Write(poke);
}

Result<size_t> RingStream::Write(std::span<const ByteSpan> pieces) {
  KVTRIE_RETURN_IF_ERROR(socket_status_);
  const Result<bool> free = CanFill(sent_);
  KVTRIE_RETURN_IF_ERROR(free.status());
  if (!*free) return size_t{0};
  const std::span<uint8_t> slot = Outgoing(sent_);
  size_t size = 0;
  for (const ByteSpan piece : pieces) {
    const ByteSpan taken = piece.first(std::min(piece.size(), slot.size() - size));
    CopyBytes(taken, slot.data() + size);
    size += taken.size();
  }
  KVTRIE_RETURN_IF_ERROR(Publish(sent_++, size));
  return size;
}

Result<size_t> RingStream::Read(std::span<uint8_t> into) {
  if (unread_.empty()) {
    const Result<size_t> size = Arrived(received_);
    KVTRIE_RETURN_IF_ERROR(size.status());
    if (*size > Incoming(received_).size()) return Damaged("a message overruns its slot");
    if (*size == 0) return socket_status_.ok() ? size : socket_status_;
    unread_ = Incoming(received_).first(*size);
  }
  const ByteSpan taken = unread_.first(std::min(into.size(), unread_.size()));
  // A client decodes what it reads at once, and a node does not look at it.
  (side_ == Side::kNode ? CopyPastCache : CopyBytes)(taken, into.data());
  Consume(taken.size());
  return taken.size();
}

void RingStream::Consume(size_t bytes) {
  unread_ = unread_.subspan(bytes);
  if (unread_.empty()) Release(received_++);
}

}  // namespace kvtrie
