#pragma once

#include <cstdint>

namespace kvtrie {

// How the policy has done against LRU, in tokens. It fades as requests come.
struct LruScore {
  // The policy's hits, less LRU's.
  struct Lead {
    double tokens = 0;
    double variance = 0;  // If it were luck.
  };

  double lru_hits = 0;
  double age = 0;  // Of the score since the cache filled. It is 1 when the policy has waited long enough for a lead.
  Lead lead;
  Lead recent;  // It fades much faster, so that an old lead hides no change in the traffic.

  // Over that many requests, while LRU keeps what is not used for `lifetime` of them.
  void Fade(double requests, double lifetime, bool is_full);

  // Counts a part of one request's lead, or with a negative part takes that back.
  void AddLead(int64_t tokens, double part);

  // Of another node, which stands for that many.
  void Add(const LruScore& other, double nodes);

  [[nodiscard]] double gain() const { return (lru_hits + lead.tokens + 1) / (lru_hits + 1); }

  // From 1 down to 0, at which the policy evicts just as LRU does.
  [[nodiscard]] double trust() const;
};

}  // namespace kvtrie
