#pragma once

#include <memory>

#include "client/transport/transport.h"
#include "common/net/address.h"

namespace kvtrie {

// It connects at the first call, and again at the first call after a failure, so the node need not be up yet.
std::unique_ptr<Transport> MakeGrpcTransport(const Address& node);

}  // namespace kvtrie
