#include "services/replay/arc.h"

#include <algorithm>

namespace kvtrie {

void Arc::Access(uint32_t block) {
  if (capacity_ == 0) return;
  const auto b1 = static_cast<double>(b1_.size());
  const auto b2 = static_cast<double>(b2_.size());
  if (b1_.Erase(block)) {
    p_ = std::min(p_ + std::max(b2 / b1, 1.0), static_cast<double>(capacity_));
    Replace(/*for_b2=*/false);
  } else if (b2_.Erase(block)) {
    p_ = std::max(p_ - std::max(b1 / b2, 1.0), 0.0);
    Replace(/*for_b2=*/true);
  } else if (!t1_.Erase(block) && !t2_.Contains(block)) {
    Admit(block);
    return;
  }
  t2_.Push(block);
}

void Arc::Admit(uint32_t block) {
  const uint64_t l1 = t1_.size() + b1_.size();
  const uint64_t known = l1 + t2_.size() + b2_.size();
  if (t1_.size() == capacity_) {
    t1_.Pop();
  } else if (l1 == capacity_) {
    b1_.Pop();
    Replace(/*for_b2=*/false);
  } else if (known >= capacity_) {
    if (known == 2 * capacity_) b2_.Pop();
    Replace(/*for_b2=*/false);
  }
  t1_.Push(block);
}

void Arc::Replace(bool for_b2) {
  const auto t1 = static_cast<double>(t1_.size());
  if (t1 > 0 && (t1 > p_ || (for_b2 && t1 == p_))) {
    b1_.Push(t1_.Pop());
  } else {
    b2_.Push(t2_.Pop());
  }
}

}  // namespace kvtrie
