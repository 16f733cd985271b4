// Labelled messages of any size, over a pipe. direct.proto says what they mean.
#pragma once

#include <memory>

#include "common/transport/pipe.h"
#include "kvtrie/v1/direct.pb.h"

namespace kvtrie {

// How long a node waits for the replica of a ticket.
inline constexpr auto kTicketLife = std::chrono::seconds(5);

// A node closes a connection that has been idle for this long. A client does at half of it, so the two never race.
inline constexpr auto kIdleLimit = std::chrono::seconds(60);

v1::Label LabelOf(v1::Label::Kind kind);

// For a call's first message.
v1::Label LabelOf(v1::Label::Kind kind, Deadline deadline);
Deadline DeadlineOf(const v1::Label& label);

// What the last message of a call says.
Status EndingOf(const v1::Label& label, ByteSpan body);

Status ParseBody(ByteSpan body, google::protobuf::Message& message);

// One thread calls at a time. After a failure it can only be dropped.
class Connection {
 public:
  enum class Side : uint8_t { kClient, kNode };

  // As a Pipe's.
  using Handler = std::function<bool(const v1::Label& label, ByteSpan body)>;

  Connection(std::unique_ptr<Pipe> pipe, Side side) : pipe_(std::move(pipe)), side_(side) {}

  Status Send(v1::Label label, ByteSpan body, const Wait& wait);
  Status Send(v1::Label label, const google::protobuf::Message& body, const Wait& wait);
  Status SendFailure(const Status& failure, const Wait& wait);

  Status Receive(const Handler& handler, const Wait& wait);

  [[nodiscard]] Pipe& pipe() const { return *pipe_; }

 private:
  std::unique_ptr<Pipe> pipe_;
  Side side_;
};

}  // namespace kvtrie
