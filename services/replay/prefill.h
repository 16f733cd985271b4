// What prefill costs, and how much of it hits save.
#pragma once

#include "services/replay/trace.h"

namespace kvtrie {

// The FLOPs of a model's matrix products, summed over its layers.
struct PrefillWork {
  double per_token = 0;
  double per_key = 0;           // For each earlier token, in the layers of full attention.
  double per_windowed_key = 0;  // Likewise, in those with a window.
  double window = 0;

  [[nodiscard]] double OfPrefix(uint64_t tokens) const;
};

struct Prefill {
  uint64_t blocks = 0;
  uint64_t tokens = 0;
  double flops = 0;
};

// Of each request, the part that `hits` has and `already` lacks.
Prefill PrefillSaved(const Trace& trace, const Hits& hits, const Hits& already, const PrefillWork& work);

}  // namespace kvtrie
