#include "services/replay/s3_fifo.h"

#include <algorithm>
#include <utility>

namespace kvtrie {

void S3Fifo::Access(uint32_t block) {
  if (capacity_ == 0) return;
  if (const auto resident = hits_.find(block); resident != hits_.end()) {
    resident->second = std::min(resident->second + 1, 3);
    return;
  }
  const bool was_ghost = ghost_.Erase(block);
  while (hits_.size() == capacity_) {
    if (main_.size() > main_capacity_ || small_.size() == 0) {
      EvictFromMain();
    } else {
      EvictFromSmall();
    }
  }
  (was_ghost ? main_ : small_).Push(block);
  hits_[block] = 0;
}

// It evicts nothing if every block there moves on.
void S3Fifo::EvictFromSmall() {
  while (small_.size() > 0) {
    const uint32_t block = small_.Pop();
    if (std::exchange(hits_[block], 0) <= 1) {
      hits_.erase(block);
      ghost_.Push(block);
      if (ghost_.size() > main_capacity_) ghost_.Pop();
      return;
    }
    main_.Push(block);
  }
}

void S3Fifo::EvictFromMain() {
  uint32_t block = main_.Pop();
  for (; hits_[block]-- > 0; block = main_.Pop()) main_.Push(block);
  hits_.erase(block);
}

}  // namespace kvtrie
