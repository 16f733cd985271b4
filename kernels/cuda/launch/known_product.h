#pragma once

#include <vector>

#include "kernels/cuda/launch/queue.h"

namespace kvtrie::cuda {

// A product of integers, whose answer is exact in every kind of number. Its sizes fill several tiles, and end inside
// one.
class KnownProduct {
 public:
  KnownProduct();

  // Puts the factors in the queue's scratch, and waits for that.
  Product Upload(Number number, Queue& queue) const;

  // Waits for the queue, and clears the result for another try. It is false too if the queue has failed.
  bool IsAnswered(const Product& product, Queue& queue) const;

 private:
  std::vector<int8_t> factors_;  // The left rows, and then the right ones.
  std::vector<int32_t> answer_;
};

}  // namespace kvtrie::cuda
