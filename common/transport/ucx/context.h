#pragma once

#include <cstdio>
#include <functional>

#include "common/transport/ucx/library.h"
#include "common/transport/ucx/options.h"

namespace kvtrie {

struct UcxContext {
  const Ucp* ucp = nullptr;
  ucp_context_h handle = nullptr;
};

// It lasts as long as the process, and opens no TCP port. It fails if a device that the options name is missing.
Result<UcxContext> UcxContextFor(const UcxOptions& options);

// What one of UCX's functions prints. Some things it tells in no other way.
std::string Printed(const std::function<void(FILE*)>& print);

}  // namespace kvtrie
