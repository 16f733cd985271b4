#pragma once

#include <map>
#include <set>
#include <stop_token>

#include "common/transport/connection.h"
#include "services/auth/authenticator.h"
#include "services/rpc/data_plane.h"

namespace kvtrie {

// The node's end of one direct connection, on that connection's event loop. It must be owned by a shared_ptr.
//
// It reads a put's bytes straight into their blob. While a put waits for memory nothing else is read, which is the
// back-pressure on writers. Each fetch is a task of its own.
class DirectSession : public std::enable_shared_from_this<DirectSession> {
 public:
  struct Terms {
    Authenticator* authenticator;
    CallerCredentials
        presented;  // By the ticket's caller. They are checked for each call, since its rights may have ended.
    Clock::duration writer_timeout;
    NodeMetrics* metrics;
    TaskGroup* fetches;
    std::stop_token closing;  // Ends it once it has no calls.
  };

  DirectSession(DataPlane& data, std::shared_ptr<Connection> connection, Terms terms, v1::Traffic traffic);

  // Serves calls until the connection ends, and says why it did.
  Task<Status> Run();

 private:
  struct Call {
    std::shared_ptr<Outbox> outbox = std::make_shared<Outbox>();
    Caller caller;

    std::unique_ptr<SegmentUpload> upload;  // Only for a put.
    Deadline due;

    v1::FetchRequest request;
    int64_t credit = 0;
    uint64_t queued = 0;
    bool cancelled = false;
  };
  using SharedCall = std::shared_ptr<Call>;

  Task<Status> Serve();
  Task<Status> Handle(const Packet& packet);
  Status Begin(Call& call, const Packet& packet);

  // These clear `unread` if they take the packet's body. Their failure ends only the call.
  Task<Status> Upload(Call& call, const Packet& packet, bool is_first, bool& unread);
  Task<Status> ReadMessage(Call& call, const Packet& packet, google::protobuf::Message& message, bool& unread);

  static Task<> Fetch(std::shared_ptr<DirectSession> self, SharedCall call);
  Task<bool> WriteFrame(Call& call, const v1::FetchedFrame& header, const SharedBlob& frame);

  void SetDue(Call& call, Deadline due);
  void End(const SharedCall& call, const Result<v1::PutResponse>& outcome);
  void Cancel(const SharedCall& call);

  DataPlane* data_;
  const std::shared_ptr<Connection> connection_;
  const Terms terms_;
  const Admission::Kind kind_;
  prometheus::Counter* transfers_;
  const Deadline too_old_ = After(kAgeLimit);
  std::map<uint32_t, SharedCall> calls_;
  std::set<std::pair<Deadline, uint32_t>> dues_;  // Of the puts.
};

}  // namespace kvtrie
