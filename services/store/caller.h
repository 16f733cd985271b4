#pragma once

#include <string>

#include "common/base/deadline.h"

namespace kvtrie {

// Who asks, as the node has established it, and how long they will wait.
struct Caller {
  std::string tenant;
  Deadline deadline;
};

}  // namespace kvtrie
