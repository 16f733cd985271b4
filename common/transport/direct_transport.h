#pragma once

#include <functional>
#include <memory>
#include <string>

#include "common/rpc/channel.h"
#include "common/transport/transport.h"
#include "common/transport/transport_choice.h"

namespace kvtrie {

struct DirectOptions {
  TransportChoice choice = TransportChoice::kAuto;  // Any but kGrpc.
  // How long a call waits for a new connection before it goes by gRPC. It never waits past half of its time.
  Clock::duration connect_wait = std::chrono::milliseconds(20);
  // Told, inside a call, if the node answers but cannot be reached in the way that was asked for.
  std::function<void(const std::string&)> say;
};

// Frames through shared memory, TCP or RDMA, and by gRPC while none of those leads to the node. It starts nothing
// before its first call.
std::unique_ptr<Transport> MakeDirectTransport(const std::shared_ptr<Channel>& channel, DirectOptions options);

}  // namespace kvtrie
