// The engines' own prefix caches. Each evicts as vLLM does: the longest unused prompt, from its tail.
#pragma once

#include "services/replay/trace.h"

namespace kvtrie {

enum class Routing : uint8_t {
  kPrefix,  // To the longest cached prefix, among the engines that have not had far more requests than another.
  kRoundRobin,
};

struct Engines {
  uint32_t count = 1;
  uint64_t cache_tokens = 0;  // Of each.
  Routing routing = Routing::kPrefix;
};

// An engine ends up with the whole prompt whether it loads or computes it, so these do not depend on the cluster.
Hits HitsOfEngines(const Trace& trace, const Engines& engines);

}  // namespace kvtrie
