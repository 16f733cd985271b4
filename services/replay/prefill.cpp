#include "services/replay/prefill.h"

#include <algorithm>

namespace kvtrie {

double PrefillWork::OfPrefix(uint64_t tokens) const {
  const auto length = static_cast<double>(tokens);
  const double seen = std::min(length, window);
  return per_token * length + per_key * length * length / 2 + per_windowed_key * seen * (length - seen / 2);
}

Prefill PrefillSaved(const Trace& trace, const Hits& hits, const Hits& already, const PrefillWork& work) {
  Prefill saved;
  for (size_t index = 0; index < hits.size(); ++index) {
    if (hits[index] <= already[index]) continue;
    const uint64_t length = trace.requests[index].tokens;
    const uint64_t begin = std::min(uint64_t{already[index]} * trace.block_tokens, length);
    const uint64_t end = std::min(uint64_t{hits[index]} * trace.block_tokens, length);
    saved.blocks += hits[index] - already[index];
    saved.tokens += end - begin;
    saved.flops += work.OfPrefix(end) - work.OfPrefix(begin);
  }
  return saved;
}

}  // namespace kvtrie
