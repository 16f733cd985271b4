#include "services/replay/engine_caches.h"

#include <algorithm>
#include <ranges>
#include <span>

#include "services/replay/block_queue.h"

namespace kvtrie {
namespace {

struct EngineCache {
  BlockQueue blocks;  // A block is never here without its parent.
  uint64_t requests = 0;

  [[nodiscard]] size_t Match(std::span<const uint32_t> prompt) const {
    const auto is_cached = [this](uint32_t block) { return blocks.Contains(block); };
    return static_cast<size_t>(std::ranges::partition_point(prompt, is_cached) - prompt.begin());
  }
};

// Without a bound on load, one system prompt would draw every request to the engine that saw it first.
EngineCache& RouteByPrefix(std::span<EngineCache> caches, std::span<const uint32_t> prompt) {
  constexpr uint64_t kBurst = 16;
  EngineCache* best = &*std::ranges::min_element(caches, {}, &EngineCache::requests);
  const uint64_t most_requests = best->requests * 5 / 4 + kBurst;
  size_t longest = best->Match(prompt);
  for (EngineCache& cache : caches) {
    const size_t to_win = longest + (cache.requests < best->requests ? 0 : 1);
    if (cache.requests >= most_requests || to_win > prompt.size() || !cache.blocks.Contains(prompt[to_win - 1]))
      continue;
    best = &cache;
    longest = cache.Match(prompt);
  }
  return *best;
}

}  // namespace

Hits HitsOfEngines(const Trace& trace, const Engines& engines) {
  const uint64_t capacity = engines.cache_tokens / trace.block_tokens;
  std::vector<EngineCache> caches(engines.count);
  Hits hits;
  for (const Trace::Request& request : trace.requests) {
    EngineCache& cache = engines.routing == Routing::kPrefix ? RouteByPrefix(caches, request.blocks)
                                                             : caches[hits.size() % caches.size()];
    ++cache.requests;
    hits.push_back(static_cast<uint32_t>(cache.Match(request.blocks)));
    for (const uint32_t block : std::views::reverse(request.blocks)) cache.blocks.Push(block);
    while (cache.blocks.size() > capacity) cache.blocks.Pop();
  }
  return hits;
}

}  // namespace kvtrie
