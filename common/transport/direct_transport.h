#pragma once

#include <functional>
#include <memory>
#include <string>

#include "common/rpc/channel.h"
#include "common/transport/transport.h"

namespace kvtrie {

struct DirectOptions {
  bool shared_memory = true;  // Otherwise UCX.
  // How long a call waits for a new connection before it goes by gRPC. It never waits past half of its time.
  Clock::duration connect_wait = std::chrono::milliseconds(20);
  // Told once, on a caller's thread, if the node answers but cannot be reached directly.
  std::function<void(const std::string&)> say;
};

// Frames through shared memory or UCX, and by gRPC while that does not lead to the node. It starts nothing before its
// first call.
std::unique_ptr<Transport> MakeDirectTransport(const std::shared_ptr<Channel>& channel, DirectOptions options);

}  // namespace kvtrie
