// Published policies that no node runs. Blocks are sharded as in a simulated cluster, and each node evicts by itself.
#pragma once

#include "services/replay/trace.h"

namespace kvtrie {

Hits HitsOfS3Fifo(const Trace& trace, uint64_t capacity_blocks, uint32_t nodes);
Hits HitsOfArc(const Trace& trace, uint64_t capacity_blocks, uint32_t nodes);

}  // namespace kvtrie
