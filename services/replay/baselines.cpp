#include "services/replay/baselines.h"

#include <algorithm>

#include "services/replay/arc.h"
#include "services/replay/placement.h"
#include "services/replay/s3_fifo.h"

namespace kvtrie {
namespace {

// A request is one access to each of its blocks. The resident ones come first, so that it does not evict what it has
// just hit, and the deeper before their parents, so that a prompt loses its tail first, as it does under LRU.
template <typename Cache>
Hits HitsOfBaseline(const Trace& trace, uint64_t capacity_blocks, uint32_t nodes) {
  std::vector<Cache> caches;
  caches.reserve(nodes);
  for (uint32_t node = 0; node < nodes; ++node) caches.emplace_back(RoomOfNode(node, nodes, capacity_blocks));
  const std::vector<uint32_t> owners = NodesOfBlocks(trace, nodes);
  const auto is_resident = [&](uint32_t block) { return caches[owners[block]].Contains(block); };
  Hits hits;
  for (const Trace::Request& request : trace.requests) {
    const auto missing = std::ranges::find_if_not(request.blocks, is_resident);
    hits.push_back(static_cast<uint32_t>(missing - request.blocks.begin()));
    std::vector<uint32_t> accesses(request.blocks.rbegin(), request.blocks.rend());
    std::ranges::stable_partition(accesses, is_resident);
    for (const uint32_t block : accesses) caches[owners[block]].Access(block);
  }
  return hits;
}

}  // namespace

Hits HitsOfS3Fifo(const Trace& trace, uint64_t capacity_blocks, uint32_t nodes) {
  return HitsOfBaseline<S3Fifo>(trace, capacity_blocks, nodes);
}

Hits HitsOfArc(const Trace& trace, uint64_t capacity_blocks, uint32_t nodes) {
  return HitsOfBaseline<Arc>(trace, capacity_blocks, nodes);
}

}  // namespace kvtrie
