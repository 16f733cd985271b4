// How a simulated cluster is sharded, whatever its policy.
#pragma once

#include <algorithm>
#include <vector>

#include "common/base/limits.h"
#include "services/replay/trace.h"

namespace kvtrie {

// SplitMix64's finaliser, which gives only zero for zero.
constexpr uint64_t NameOfBlock(uint32_t block) {
  uint64_t name = uint64_t{block} + 1;
  name = (name ^ (name >> 30)) * 0xBF58476D1CE4E5B9;
  name = (name ^ (name >> 27)) * 0x94D049BB133111EB;
  return name ^ (name >> 31);
}

// For each of the trace's blocks. Those that are smaller than a node's lie together, as their tokens would.
inline std::vector<uint32_t> NodesOfBlocks(const Trace& trace, uint32_t nodes) {
  const size_t together = std::max(kBlockTokens / trace.block_tokens, 1U);
  std::vector<uint32_t> owners(trace.distinct_blocks);
  for (const Trace::Request& request : trace.requests) {
    for (size_t depth = 0; depth < request.blocks.size(); ++depth)
      owners[request.blocks[depth]] =
          static_cast<uint32_t>(NameOfBlock(request.blocks[depth - depth % together]) % nodes);
  }
  return owners;
}

constexpr uint64_t RoomOfNode(uint32_t node, uint32_t nodes, uint64_t capacity_blocks) {
  return capacity_blocks / nodes + (node < capacity_blocks % nodes ? 1 : 0);
}

}  // namespace kvtrie
