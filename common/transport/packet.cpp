#include "common/transport/packet.h"

#include <algorithm>

#include "common/rpc/wire.h"

namespace kvtrie {
namespace {

constexpr std::chrono::microseconds kLongestCall = std::chrono::hours(1);

}  // namespace

v1::Label LabelOf(v1::Label::Kind kind) {
  v1::Label label;
  label.set_kind(kind);
  return label;
}

v1::Label LabelOf(v1::Label::Kind kind, Deadline deadline) {
  v1::Label label = LabelOf(kind);
  const auto left = std::chrono::floor<std::chrono::microseconds>(deadline - Clock::now());
  label.set_microseconds(static_cast<uint64_t>(std::clamp(left, {}, kLongestCall).count()) + 1);
  return label;
}

Deadline DeadlineOf(const v1::Label& label) {
  return After(std::chrono::microseconds(std::min<uint64_t>(label.microseconds(), kLongestCall.count())));
}

Status EndingOf(const v1::Label& label, ByteSpan body) {
  if (label.kind() != v1::Label::KIND_END) return Damaged("a packet of kind ", label.kind(), " is out of place");
  if (label.code() == 0) return {};
  const uint32_t code =
      label.code() > grpc::StatusCode::UNAUTHENTICATED ? uint32_t{grpc::StatusCode::UNKNOWN} : label.code();
  return FromWire(grpc::Status(static_cast<grpc::StatusCode>(code), std::string(AsText(body))));
}

Status ParseBody(ByteSpan body, google::protobuf::Message& message) {
  if (body.size() <= kMaxMessageBytes && message.ParseFromArray(body.data(), static_cast<int>(body.size()))) return {};
  return Invalid("a message is not a ", message.GetTypeName());
}

}  // namespace kvtrie
