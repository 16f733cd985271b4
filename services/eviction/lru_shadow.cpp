#include "services/eviction/lru_shadow.h"

#include <algorithm>
#include <iterator>

namespace kvtrie {

void LruShadow::SetCapacity(uint64_t bytes) {
  capacity_ = bytes;
  Trim();
}

double LruShadow::ChanceOf(const Usage& usage) const {
  if (!Holds(usage)) return 0;
  if (bytes_ <= capacity_ || std::prev(stretches_.upper_bound(usage.last)) != stretches_.begin()) return 1;
  return std::max(0.0, 1 - static_cast<double>(bytes_ - capacity_) / static_cast<double>(stretches_.begin()->second));
}

void LruShadow::Use(Usage& usage, Tick now) {
  if (Holds(usage)) {
    if (usage.last == now) return;
    Withdraw(usage);
  }
  usage.last = now;
  usage.in_lru = usage.bytes > 0;
  if (!usage.in_lru) return;
  if (stretches_.empty() || stretches_.rbegin()->second > bytes_ / kStretches)
    stretches_.try_emplace(stretches_.end(), now);
  stretches_.rbegin()->second += usage.bytes;
  bytes_ += usage.bytes;
  Trim();
}

void LruShadow::Resize(Usage& usage, uint32_t bytes, Tick now) {
  if (Holds(usage)) Withdraw(usage);
  usage.in_lru = false;
  usage.bytes = bytes;
  Use(usage, now);
}

void LruShadow::Reload(Usage& usage, uint32_t bytes) {
  usage = {.bytes = bytes, .in_lru = frontier_ == 0};
  if (!usage.in_lru) return;
  stretches_[0] += bytes;
  bytes_ += bytes;
  Trim();
}

void LruShadow::Withdraw(const Usage& usage) {
  const auto stretch = std::prev(stretches_.upper_bound(usage.last));
  stretch->second -= usage.bytes;
  bytes_ -= usage.bytes;
}

// The oldest stretch stays until the others fill the capacity.
void LruShadow::Trim() {
  while (stretches_.size() > 1 && bytes_ - stretches_.begin()->second >= capacity_) {
    bytes_ -= stretches_.begin()->second;
    frontier_ = stretches_.erase(stretches_.begin())->first;
  }
  if (stretches_.size() <= 4 * kStretches) return;
  for (auto stretch = stretches_.begin(), next = std::next(stretch); next != stretches_.end();
       next = std::next(stretch)) {
    if (stretch->second + next->second > bytes_ / kStretches) {
      stretch = next;
    } else {
      stretch->second += next->second;
      stretch = std::prev(stretches_.erase(next));
    }
  }
}

}  // namespace kvtrie
