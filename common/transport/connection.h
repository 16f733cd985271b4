// The packets of many calls, over one byte stream.
#pragma once

#include <deque>

#include "common/async/signal.h"
#include "common/buffer/shared_bytes.h"
#include "common/transport/byte_stream.h"
#include "common/transport/packet.h"

namespace kvtrie {

// What one call has yet to send. Calls take turns, a packet at a time.
struct Outbox {
  struct Message {
    v1::Label label;
    SharedBytes body;
  };

  uint32_t call = 0;
  std::shared_ptr<Signal> changed = std::make_shared<Signal>();  // Notified as `written` grows.
  std::atomic<uint64_t> written = 0;                             // Bytes of bodies.

  // For a put. A node reserves all of a frame at its start, and could wait for the memory of other frames whose rest
  // lies behind that start.
  bool keeps_frames_together = false;

  // The connection's own.
  std::deque<Message> messages;
  bool listed = false;
};

// Only the event loop that made it may call. One task reads, and closes it in the end.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  // It must be owned by a shared_ptr.
  explicit Connection(std::unique_ptr<ByteStream> stream) { Attach(std::move(stream)); }

  // To put a ring in the socket's place, while nothing is being sent or read.
  std::unique_ptr<ByteStream> Detach() { return std::move(stream_); }
  void Attach(std::unique_ptr<ByteStream> stream);

  // It never waits, so the caller bounds what it has unwritten. A FRAME or DATA is cut into packets.
  void Send(const std::shared_ptr<Outbox>& outbox, v1::Label label, SharedBytes body = {});
  void Drop(Outbox& outbox);
  void Write();  // What the stream takes now.
  Task<Status> Flush(Outbox& outbox, Deadline deadline);

  // kDeadlineExceeded leaves the connection as it was. The packet's body must be taken before the next.
  Task<Result<Packet>> Receive(Deadline deadline);

  // Each takes all of the body, and fails the connection if that stalls until the deadline.
  Task<Status> ReadBody(std::span<uint8_t> into, Deadline deadline);
  Task<Result<Bytes>> ReadBody(const Packet& packet, Deadline deadline);
  Task<Status> SkipBody(const Packet& packet, Deadline deadline);

  // Has Receive return as if its deadline had passed.
  void Interrupt();

  // The first failure counts. Close also frees the stream.
  void Fail(const Status& failure);
  void Close(const Status& failure);

  [[nodiscard]] const Status& status() const { return status_; }
  [[nodiscard]] ByteStream& stream() const { return *stream_; }
  [[nodiscard]] Clock::time_point last_written() const { return last_written_; }

 private:
  struct Outgoing {
    Bytes head;
    SharedBytes body;
    std::shared_ptr<Outbox> outbox;
    size_t done = 0;
  };

  void Refill();
  void Advance(size_t bytes);

  // False until all of the next packet's header and label are here.
  Result<bool> ReadHead();

  std::unique_ptr<ByteStream> stream_;
  Status status_;

  std::deque<std::shared_ptr<Outbox>> turns_;
  std::deque<Outgoing> writing_;
  size_t queued_messages_ = 0;
  size_t queued_since_write_ = 0;
  bool blocked_ = false;
  bool write_posted_ = false;
  Clock::time_point last_written_ = Clock::now();

  Signal readable_;
  bool interrupted_ = false;
  std::array<uint8_t, sizeof(PacketHeader) + kMaxLabelBytes> head_{};
  size_t head_bytes_ = 0;
  size_t read_in_turn_ = 0;
};

// A body for Send.
SharedBytes BodyOf(const google::protobuf::Message& message);

}  // namespace kvtrie
