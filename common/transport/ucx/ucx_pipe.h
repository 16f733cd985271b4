// A pipe of UCX active messages. Each has a worker of its own, so a slow call holds up no other.
#pragma once

#include <memory>

#include "common/rpc/ip.h"
#include "common/transport/pipe.h"

namespace kvtrie {

struct UcxOptions {
  std::string transports = "tcp";  // As in UCX_TLS.
  std::string devices;             // For RDMA, as in UCX_NET_DEVICES.
};

struct UcxOffer {
  std::unique_ptr<Pipe> pipe;
  uint16_t port = 0;
};

// The node's end. It listens on `own` until one client has connected, and must begin by receiving.
Result<UcxOffer> OfferUcxPipe(const Ip& own, const UcxOptions& options);

// The client's end. A failure to connect shows in its first calls.
Result<std::unique_ptr<Pipe>> JoinUcxPipe(const Ip& node, uint16_t port, const UcxOptions& options);

}  // namespace kvtrie
