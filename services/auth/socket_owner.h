#pragma once

#include <sys/types.h>

#include "common/rpc/ip.h"

namespace kvtrie {

struct Endpoint {
  Ip ip;
  uint16_t port = 0;
};

// The user whose open TCP socket at `own` is connected to `peer`, as this machine's kernel knows it. kNotFound if there
// is no such socket.
Result<uid_t> OwnerOfSocket(const Endpoint& own, const Endpoint& peer);

}  // namespace kvtrie
