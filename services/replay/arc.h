#pragma once

#include "services/replay/block_queue.h"

namespace kvtrie {

// The Adaptive Replacement Cache of Megiddo and Modha (FAST 2003), with the names of their paper.
class Arc {
 public:
  explicit Arc(uint64_t capacity) : capacity_(capacity) {}

  [[nodiscard]] bool Contains(uint32_t block) const { return t1_.Contains(block) || t2_.Contains(block); }
  void Access(uint32_t block);

 private:
  void Admit(uint32_t block);
  void Replace(bool for_b2);

  uint64_t capacity_;
  double p_ = 0;   // The size that T1 should have.
  BlockQueue t1_;  // Resident, and seen once lately.
  BlockQueue t2_;  // Resident, and seen more often.
  BlockQueue b1_;  // Evicted from T1.
  BlockQueue b2_;  // Evicted from T2.
};

}  // namespace kvtrie
