#include "services/replay/simulation.h"

#include <algorithm>
#include <numeric>
#include <queue>
#include <ranges>
#include <tuple>
#include <utility>

namespace kvtrie {
namespace {

double ShareOf(const Trace& trace, uint64_t hits) {
  return static_cast<double>(hits) / static_cast<double>(std::max<uint64_t>(trace.requested_blocks(), 1));
}

}  // namespace

double Replay(const Trace& trace, const Deployment& deployment) {
  return HitRatio(trace, HitsOnCluster(trace, deployment));
}

double HitRatio(const Trace& trace, const Hits& hits) {
  return ShareOf(trace, std::accumulate(hits.begin(), hits.end(), uint64_t{0}));
}

// A block is next needed no sooner than its parent, so with the deeper going first what is stored is always a prefix.
double ReplayBelady(const Trace& trace, uint64_t capacity_blocks) {
  constexpr uint32_t kNotAgain = UINT32_MAX;
  std::vector<uint32_t> next_use(trace.distinct_blocks, kNotAgain);
  std::vector<uint32_t> next_uses;  // For each requested block, from the last to the first.
  for (auto index = static_cast<uint32_t>(trace.requests.size()); index-- > 0;) {
    for (const uint32_t block : std::views::reverse(trace.requests[index].blocks)) {
      next_uses.push_back(std::exchange(next_use[block], index));
    }
  }
  // An item whose use has passed is stale. It sinks below all that are not, and is never taken.
  std::priority_queue<std::tuple<uint32_t, uint32_t, uint32_t>> furthest;
  std::vector<bool> stored(trace.distinct_blocks);
  uint64_t size = 0;
  uint64_t hits = 0;
  for (const Trace::Request& request : trace.requests) {
    for (uint32_t depth = 0; depth < request.blocks.size(); ++depth, next_uses.pop_back()) {
      const uint32_t block = request.blocks[depth];
      ++(stored[block] ? hits : size);
      stored[block] = true;
      furthest.emplace(next_uses.back(), depth, block);
    }
    for (; size > capacity_blocks; --size, furthest.pop()) stored[std::get<2>(furthest.top())] = false;
  }
  return ShareOf(trace, hits);
}

Hits MostHits(const Trace& trace) {
  std::vector<bool> seen(trace.distinct_blocks);
  Hits hits;
  for (const Trace::Request& request : trace.requests) {
    uint32_t& count = hits.emplace_back();
    for (const uint32_t block : request.blocks) {
      if (seen[block]) ++count;
      seen[block] = true;
    }
  }
  return hits;
}

double HitRatioLimit(const Trace& trace) { return ShareOf(trace, trace.requested_blocks() - trace.distinct_blocks); }

}  // namespace kvtrie
