// Hit ratios: blocks hit over blocks requested. A request hits its longest stored prefix, and then stores the rest.
#pragma once

#include "services/replay/cluster_simulation.h"
#include "services/replay/trace.h"

namespace kvtrie {

double Replay(const Trace& trace, const Deployment& deployment);

double HitRatio(const Trace& trace, const Hits& hits);

// Of one cache that knows the future, which no policy can beat.
double ReplayBelady(const Trace& trace, uint64_t capacity_blocks);

// Of a cache that never evicts.
Hits MostHits(const Trace& trace);
double HitRatioLimit(const Trace& trace);

}  // namespace kvtrie
