#include "common/transport/connection.h"

#include <algorithm>
#include <array>

#include "common/rpc/wire.h"

namespace kvtrie {
namespace {

constexpr std::chrono::microseconds kLongestCall = std::chrono::hours(1);

// Puts the messages of a pipe back together.
class BodyJoiner {
 public:
  BodyJoiner(const Connection::Handler& handler, uint64_t limit) : handler_(&handler), limit_(limit) {}

  // Whether another message is wanted.
  bool Accept(ByteSpan head, ByteSpan piece) {
    if (missing_ == 0) {
      if (head.empty() || !label_.ParseFromArray(head.data(), static_cast<int>(head.size()))) {
        return Fail(Damaged("a message has no label"));
      }
      if (piece.size() == label_.size()) return (*handler_)(label_, piece);
      if (label_.size() > limit_) {
        return Fail(Damaged("a message of ", label_.size(), " bytes is past the limit of ", limit_));
      }
      missing_ = label_.size();
      joined_.clear();
      joined_.reserve(missing_);
    } else if (!head.empty()) {
      return Fail(Damaged("a message is shorter than its label says"));
    }
    if (piece.size() > missing_) return Fail(Damaged("a message is longer than its label says"));
    AppendBytes(joined_, piece);
    missing_ -= piece.size();
    return missing_ > 0 || (*handler_)(label_, joined_);
  }

  [[nodiscard]] const Status& status() const { return status_; }

 private:
  bool Fail(Status status) {
    status_ = std::move(status);
    return false;
  }

  const Connection::Handler* handler_;
  uint64_t limit_;
  v1::Label label_;
  Bytes joined_;
  uint64_t missing_ = 0;
  Status status_;
};

}  // namespace

v1::Label LabelOf(v1::Label::Kind kind) {
  v1::Label label;
  label.set_kind(kind);
  return label;
}

v1::Label LabelOf(v1::Label::Kind kind, Deadline deadline) {
  v1::Label label = LabelOf(kind);
  const auto left = std::chrono::ceil<std::chrono::microseconds>(deadline - Clock::now());
  label.set_microseconds(static_cast<uint64_t>(std::clamp(left, {}, kLongestCall).count()));
  return label;
}

Deadline DeadlineOf(const v1::Label& label) {
  return After(std::chrono::microseconds(std::min<uint64_t>(label.microseconds(), kLongestCall.count())));
}

Status EndingOf(const v1::Label& label, ByteSpan body) {
  if (label.kind() != v1::Label::KIND_END) return Damaged("a message of kind ", label.kind(), " is out of place");
  if (label.code() == 0) return {};
  const uint32_t code =
      label.code() > grpc::StatusCode::UNAUTHENTICATED ? uint32_t{grpc::StatusCode::UNKNOWN} : label.code();
  return FromWire(grpc::Status(static_cast<grpc::StatusCode>(code), std::string(AsText(body))));
}

// From a copy, since the peer can still write to shared memory.
Status ParseBody(ByteSpan body, google::protobuf::Message& message) {
  if (body.size() <= kMaxMessageBytes && message.ParseFromString(std::string(AsText(body)))) return {};
  return Invalid("a message is not a ", message.GetTypeName());
}

Status Connection::Send(v1::Label label, ByteSpan body, const Wait& wait) {
  label.set_size(body.size());
  std::array<uint8_t, kMaxHeadBytes> room{};
  if (!label.SerializeToArray(room.data(), room.size())) return Invalid("a label is too large");
  ByteSpan head = ByteSpan(room).first(static_cast<size_t>(label.GetCachedSize()));
  do {
    const ByteSpan piece = body.first(std::min(body.size(), side_ == Side::kNode ? kMaxBodyBytes : kMaxUploadBytes));
    KVTRIE_RETURN_IF_ERROR(pipe_->Send(head, piece, wait));
    head = {};
    body = body.subspan(piece.size());
  } while (!body.empty());
  return {};
}

Status Connection::Send(v1::Label label, const google::protobuf::Message& body, const Wait& wait) {
  return Send(std::move(label), AsBytes(body.SerializeAsString()), wait);
}

Status Connection::SendFailure(const Status& failure, const Wait& wait) {
  v1::Label label = LabelOf(v1::Label::KIND_END);
  label.set_code(ToWire(failure).error_code());
  return Send(std::move(label), AsBytes(failure.message()), wait);
}

Status Connection::Receive(const Handler& handler, const Wait& wait) {
  BodyJoiner joiner(handler, side_ == Side::kNode ? uint64_t{kMaxMessageBytes} : kMaxFrameBytes);
  KVTRIE_RETURN_IF_ERROR(
      pipe_->Receive([&joiner](ByteSpan head, ByteSpan piece) { return joiner.Accept(head, piece); }, wait));
  return joiner.status();
}

}  // namespace kvtrie
