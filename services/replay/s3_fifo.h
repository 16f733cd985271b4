#pragma once

#include "services/replay/block_queue.h"

namespace kvtrie {

// S3-FIFO, of Yang, Zhang, Qiu, Yue and Rashmi (SOSP 2023). The small queue has a tenth of the capacity, and the ghost
// queue as many entries as the main one.
class S3Fifo {
 public:
  explicit S3Fifo(uint64_t capacity) : capacity_(capacity), main_capacity_(capacity - capacity / 10) {}

  [[nodiscard]] bool Contains(uint32_t block) const { return hits_.contains(block); }
  void Access(uint32_t block);

 private:
  void EvictFromSmall();
  void EvictFromMain();

  uint64_t capacity_;
  uint64_t main_capacity_;
  BlockQueue small_;
  BlockQueue main_;
  BlockQueue ghost_;
  absl::flat_hash_map<uint32_t, int> hits_;  // Of each resident block, and three at most.
};

}  // namespace kvtrie
