#pragma once

#include <memory>
#include <optional>
#include <stop_token>

#include "common/transport/connection.h"
#include "common/transport/shm/shared_pipe.h"
#include "services/auth/authenticator.h"
#include "services/rpc/data_plane.h"

namespace kvtrie {

// The node's end of one direct connection.
class DirectSession {
 public:
  struct Terms {
    Authenticator* authenticator;
    CallerCredentials
        presented;  // Of the ticket's caller. It is checked for each call, since its rights may have ended.
    Secret secret;
    Clock::duration writer_timeout;
    NodeMetrics* metrics;
    std::stop_token closing;  // Ends it between calls.
    std::stop_token closed;   // Ends it at once.
  };

  DirectSession(DataPlane& data, std::unique_ptr<Pipe> pipe, Terms terms)
      : data_(&data), connection_(std::move(pipe), Connection::Side::kNode), terms_(std::move(terms)) {}

  // Serves calls until the connection ends, and says why it did.
  Status Run();

 private:
  Status Welcome();
  Status ServeCall();
  Status ServeFetch(ByteSpan body);
  Status EndPut();

  // Whether the call goes on.
  bool Accept(const v1::Label& label, ByteSpan body);
  Status Upload(const v1::Label& label, ByteSpan body);

  DataPlane* data_;
  Connection connection_;
  Terms terms_;
  prometheus::Counter* transfers_ = nullptr;

  // Of the call under way.
  Deadline deadline_;
  Wait wait_;
  std::optional<Bytes> fetch_;
  std::unique_ptr<SegmentUpload> upload_;
  Status refusal_;
  bool put_closed_ = false;
};

}  // namespace kvtrie
