#include "common/transport/connection.h"

#include "common/buffer/buffer_pool.h"
#include "common/rpc/wire.h"

namespace kvtrie {
namespace {

// Fewer bytes wait for the end of the loop's round, so that small packets share a write.
constexpr size_t kWrittenAtOnceBytes = size_t{256} * 1024;
constexpr size_t kSkippedAtOnceBytes = size_t{32} * 1024;
constexpr size_t kPacketsInAWrite = 64;

// A peer that asks and never reads would otherwise fill memory with answers.
constexpr size_t kMostQueuedMessages = 1 << 16;

// After this much the reader lets the loop's other work run. A packet counts as 4 KiB at least.
constexpr size_t kTurnBytes = size_t{256} * 1024;

bool IsFrameBytes(const v1::Label& label) {
  return label.kind() == v1::Label::KIND_FRAME || label.kind() == v1::Label::KIND_DATA;
}

}  // namespace

SharedBytes BodyOf(const google::protobuf::Message& message) {
  const auto bytes = std::make_shared<const std::string>(message.SerializeAsString());
  return {AsBytes(*bytes), bytes};
}

void Connection::Attach(std::unique_ptr<ByteStream> stream) {
  stream_ = std::move(stream);
  blocked_ = false;
  stream_->OnReady([this] {
    blocked_ = false;
    Write();
    readable_.Notify();
  });
}

void Connection::Send(const std::shared_ptr<Outbox>& outbox, v1::Label label, SharedBytes body) {
  if (queued_messages_ == kMostQueuedMessages) Fail(Error(Code::kUnavailable, "the other end reads nothing"));
  if (!status_.ok()) return;
  const bool at_once = (queued_since_write_ += body.span.size()) >= kWrittenAtOnceBytes;
  outbox->messages.push_back({std::move(label), std::move(body)});
  ++queued_messages_;
  if (!std::exchange(outbox->listed, true)) turns_.push_back(outbox);
  if (at_once) {
    Write();
  } else if (!std::exchange(write_posted_, true)) {
    EventLoop::Current()->Post([self = shared_from_this()] {
      self->write_posted_ = false;
      self->Write();
    });
  }
}

void Connection::Drop(Outbox& outbox) { queued_messages_ -= std::exchange(outbox.messages, {}).size(); }

Task<Status> Connection::Flush(Outbox& outbox, Deadline deadline) {
  while (status_.ok() && (!outbox.messages.empty() || !writing_.empty())) {
    const bool moved = co_await outbox.changed->Wait(deadline);
    if (!moved) Fail(Error(Code::kUnavailable, "the other end reads nothing"));
  }
  co_return status_;
}

void Connection::Write() {
  queued_since_write_ = 0;
  std::vector<ByteSpan> pieces;
  while (status_.ok() && !blocked_) {
    if (writing_.empty()) Refill();
    if (writing_.empty()) return;
    pieces.clear();
    for (const Outgoing& packet : writing_) {
      if (packet.done < packet.head.size()) pieces.push_back(ByteSpan(packet.head).subspan(packet.done));
      pieces.push_back(packet.body.span.subspan(std::max(packet.done, packet.head.size()) - packet.head.size()));
    }
    const Result<size_t> taken = stream_->Write(pieces);
    if (!taken.ok()) {
      Fail(taken.status());
      return;
    }
    blocked_ = *taken == 0;
    Advance(*taken);
  }
}

void Connection::Refill() {
  const size_t most = stream_->write_bytes();
  for (size_t bytes = 0; !turns_.empty() && writing_.size() < kPacketsInAWrite;) {
    const std::shared_ptr<Outbox> outbox = turns_.front();
    if (!outbox->messages.empty()) {
      auto& [label, body] = outbox->messages.front();
      const size_t head_bytes = sizeof(PacketHeader) + label.ByteSizeLong();
      const size_t size = IsFrameBytes(label) ? std::min(body.span.size(), most - head_bytes) : body.span.size();
      bytes += head_bytes + size;
      if (bytes > most && !writing_.empty()) return;
      Bytes head;
      AppendField(
          head, PacketHeader{outbox->call, static_cast<uint32_t>(label.GetCachedSize()), static_cast<uint32_t>(size)});
      head.resize(head_bytes);
      label.SerializeWithCachedSizesToArray(head.data() + sizeof(PacketHeader));
      writing_.push_back({std::move(head), {body.span.first(size), body.owner}, outbox});
      body.span = body.span.subspan(size);
      const bool inside_frame = !body.span.empty() || label.kind() == v1::Label::KIND_PUT;
      label = LabelOf(v1::Label::KIND_DATA);
      if (body.span.empty()) {
        outbox->messages.pop_front();
        --queued_messages_;
      }
      if (inside_frame && outbox->keeps_frames_together) continue;
    }
    turns_.pop_front();
    outbox->listed = !outbox->messages.empty();
    if (outbox->listed) turns_.push_back(outbox);
  }
}

void Connection::Advance(size_t bytes) {
  if (bytes > 0) last_written_ = Clock::now();
  while (bytes > 0) {
    Outgoing& packet = writing_.front();
    const size_t size = packet.head.size() + packet.body.span.size();
    const size_t step = std::min(bytes, size - packet.done);
    bytes -= step;
    packet.done += step;
    if (packet.done < size) return;
    packet.outbox->written += packet.body.span.size();
    packet.outbox->changed->Notify();
    writing_.pop_front();
  }
}

Result<bool> Connection::ReadHead() {
  while (status_.ok()) {
    const size_t label_bytes =
        head_bytes_ < sizeof(PacketHeader) ? 0 : FieldReader(head_).Read<PacketHeader>().label_bytes;
    if (label_bytes > kMaxLabelBytes)
      return Damaged("a packet's label is past the limit of ", kMaxLabelBytes, " bytes");
    const size_t wanted = sizeof(PacketHeader) + label_bytes;
    if (head_bytes_ == wanted) return true;
    const Result<size_t> got = stream_->Read(std::span(head_).first(wanted).subspan(head_bytes_));
    KVTRIE_RETURN_IF_ERROR(got.status());
    if (*got == 0) return false;
    head_bytes_ += *got;
  }
  return status_;
}

Task<Result<Packet>> Connection::Receive(Deadline deadline) {
  if (read_in_turn_ >= kTurnBytes) {
    read_in_turn_ = 0;
    co_await EventLoop::Yield();
  }
  while (true) {
    const Result<bool> whole = ReadHead();
    Fail(whole.status());
    KVTRIE_CO_RETURN_IF_ERROR(status_);
    if (*whole) break;
    if (std::exchange(interrupted_, false) || Passed(deadline))
      co_return Error(Code::kDeadlineExceeded, "it is silent");
    read_in_turn_ = 0;
    co_await readable_.Wait(deadline);
  }
  head_bytes_ = 0;
  const auto header = FieldReader(head_).Read<PacketHeader>();
  Packet packet;
  packet.call = header.call;
  packet.body_bytes = header.body_bytes;
  if (packet.body_bytes > kMaxMessageBytes) Fail(Damaged("a packet is past the limit of ", kMaxMessageBytes, " bytes"));
  if (!packet.label.ParseFromArray(head_.data() + sizeof(header), static_cast<int>(header.label_bytes)))
    Fail(Damaged("a packet has no label"));
  KVTRIE_CO_RETURN_IF_ERROR(status_);
  read_in_turn_ += std::max<size_t>(packet.body_bytes, 4096);
  co_return packet;
}

Task<Status> Connection::ReadBody(std::span<uint8_t> into, Deadline deadline) {
  while (status_.ok() && !into.empty()) {
    const Result<size_t> got = stream_->Read(into);
    if (!got.ok()) {
      Fail(got.status());
    } else if (*got > 0) {
      into = into.subspan(*got);
    } else if (Passed(deadline)) {
      Fail(Error(Code::kUnavailable, "the other end has stalled inside a packet"));
    } else {
      co_await readable_.Wait(deadline);
    }
  }
  co_return status_;
}

Task<Result<Bytes>> Connection::ReadBody(const Packet& packet, Deadline deadline) {
  Bytes body(packet.body_bytes);
  KVTRIE_CO_RETURN_IF_ERROR(co_await ReadBody(body, deadline));
  co_return body;
}

Task<Status> Connection::SkipBody(const Packet& packet, Deadline deadline) {
  Bytes scratch(std::min(packet.body_bytes, kSkippedAtOnceBytes));
  for (size_t left = packet.body_bytes; left > 0; left -= scratch.size()) {
    scratch.resize(std::min(left, scratch.size()));
    KVTRIE_CO_RETURN_IF_ERROR(co_await ReadBody(scratch, deadline));
  }
  co_return status_;
}

void Connection::Interrupt() {
  interrupted_ = true;
  readable_.Notify();
}

void Connection::Fail(const Status& failure) {
  if (!status_.ok() || failure.ok()) return;
  status_ = failure;
  for (const Outgoing& packet : std::exchange(writing_, {})) packet.outbox->changed->Notify();
  for (const std::shared_ptr<Outbox>& outbox : std::exchange(turns_, {})) {
    Drop(*outbox);
    outbox->changed->Notify();
  }
  readable_.Notify();
}

void Connection::Close(const Status& failure) {
  Fail(failure.ok() ? Error(Code::kUnavailable, "the connection is closed") : failure);
  stream_.reset();
}

}  // namespace kvtrie
