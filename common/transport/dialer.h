// Opens a direct connection to a node.
#pragma once

#include <memory>
#include <stop_token>

#include "common/rpc/channel.h"
#include "common/transport/connection.h"

namespace kvtrie {

// Through shared memory, or else by UCX. It takes a few seconds at most. kNotFound means that the node answered, and
// that something stands in the way. A node on another machine has no shared memory to offer, which is kIncompatible.
Result<std::unique_ptr<Connection>> Dial(Channel& node, bool shared_memory, const std::stop_token& stop);

}  // namespace kvtrie
