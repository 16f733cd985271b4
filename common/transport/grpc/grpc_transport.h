#pragma once

#include <memory>

#include "common/rpc/channel.h"
#include "common/transport/transport.h"

namespace kvtrie {

// Frames as gRPC streams, on the connection that the node's other calls use.
std::unique_ptr<Transport> MakeGrpcTransport(std::shared_ptr<Channel> channel);

}  // namespace kvtrie
