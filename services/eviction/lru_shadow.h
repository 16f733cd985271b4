#pragma once

#include <absl/container/btree_map.h>

#include "services/eviction/usage.h"

namespace kvtrie {

// Tells what LRU would have held in the same room. LRU holds exactly what was used
// since some moment, so this needs no keys: only the bytes that were last used in each stretch of time.
class LruShadow {
 public:
  // Until the first call, everything fits.
  void SetCapacity(uint64_t bytes);

  // That LRU holds it: 0 or 1, except in the oldest stretch, of which only a part fits.
  [[nodiscard]] double ChanceOf(const Usage& usage) const;

  // Sets the time of a segment's last use.
  void Use(Usage& usage, Tick now);

  // The same, for one that has just been stored.
  void Resize(Usage& usage, uint32_t bytes, Tick now);

  // For one from before the first tick.
  void Reload(Usage& usage, uint32_t bytes);

  [[nodiscard]] bool is_full() const { return frontier_ > 0; }

  // How long LRU keeps what is not used.
  [[nodiscard]] Tick Lifetime(Tick now) const { return now - frontier_ + 1; }

 private:
  static constexpr uint64_t kStretches = 512;  // To the capacity. There are at most four times as many.

  [[nodiscard]] bool Holds(const Usage& usage) const { return usage.in_lru && usage.last >= frontier_; }
  void Withdraw(const Usage& usage);
  void Trim();

  absl::btree_map<Tick, uint64_t> stretches_;  // Their bytes, by their start.
  uint64_t bytes_ = 0;
  uint64_t capacity_ = UINT64_MAX;
  Tick frontier_ = 0;
};

}  // namespace kvtrie
