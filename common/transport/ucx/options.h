#pragma once

#include <string>

#include "common/base/result.h"

namespace kvtrie {

struct UcxOptions {
  std::string transports;  // As in UCX_TLS.
  std::string devices;     // As in UCX_NET_DEVICES. Empty leaves the choice to that variable.
};

// The list without tcp, which may leave none. UCX's own TCP lets whoever reaches its port write to the process's
// memory, so names that could stand for it, such as all, are refused.
Result<std::string> RdmaTransportsIn(const std::string& list);

}  // namespace kvtrie
