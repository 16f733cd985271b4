// Drives the nodes' own eviction policies with a trace.
#pragma once

#include "services/eviction/choice.h"
#include "services/replay/trace.h"

namespace kvtrie {

struct Deployment {
  uint64_t capacity_blocks = 0;  // Of all nodes together, with one copy of each block.
  PolicyChoice policy = PolicyChoice::kReuse;
  uint32_t nodes = 1;  // Each sees only its own blocks.
};

// Makes the calls to each node's policy that a get and then a put of each request would.
Hits HitsOnCluster(const Trace& trace, const Deployment& deployment);

}  // namespace kvtrie
