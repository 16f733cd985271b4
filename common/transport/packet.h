// What a direct connection carries. direct.proto says what the labels mean.
#pragma once

#include <array>

#include "common/base/bytes.h"
#include "common/base/deadline.h"
#include "common/base/limits.h"
#include "common/base/result.h"
#include "kvtrie/v1/direct.pb.h"

namespace kvtrie {

using Secret = std::array<uint8_t, 16>;

// A connection begins with this and a ticket's id. Neither HTTP/2 nor TLS begins with its first letter.
inline constexpr std::string_view kPreface = "KVTD";
inline constexpr size_t kPrefaceBytes = kPreface.size() + sizeof(Secret);

// How long a node waits for the holder of a ticket.
inline constexpr auto kTicketLife = std::chrono::seconds(5);

// A node closes a connection that has been idle for this long, and begins no call on one that is this old. A client
// leaves it at half of each, so the two never race.
inline constexpr auto kIdleLimit = std::chrono::minutes(10);
inline constexpr auto kAgeLimit = std::chrono::minutes(60);

// The label and the body follow.
struct PacketHeader {
  uint32_t call = 0;
  uint32_t label_bytes = 0;
  uint32_t body_bytes = 0;
};

inline constexpr size_t kMaxLabelBytes = 760;

// A packet of this size holds a frame of a MiB of KV, which can then be decoded where it arrives.
inline constexpr size_t kLargePacketBytes = kMiB + 8192;

struct Packet {
  uint32_t call = 0;
  v1::Label label;
  size_t body_bytes = 0;
};

v1::Label LabelOf(v1::Label::Kind kind);

// For a call's first packet.
v1::Label LabelOf(v1::Label::Kind kind, Deadline deadline);
Deadline DeadlineOf(const v1::Label& label);

// What the last packet of a call says.
Status EndingOf(const v1::Label& label, ByteSpan body);

Status ParseBody(ByteSpan body, google::protobuf::Message& message);

}  // namespace kvtrie
