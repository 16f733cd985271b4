#pragma once

#include "common/rpc/ip.h"
#include "common/transport/ucx/library.h"
#include "common/transport/ucx/ucx_pipe.h"

namespace kvtrie {

struct UcxContext {
  const Ucp* ucp = nullptr;
  ucp_context_h handle = nullptr;
};

// UCX, set up to open TCP ports on `own` alone. It lasts as long as the process.
Result<UcxContext> UcxContextFor(const Ip& own, const UcxOptions& options, bool is_node);

}  // namespace kvtrie
