// How much information the tokens of a prompt carry.
#pragma once

#include <span>
#include <vector>

#include "client/types/nearness.h"

namespace kvtrie::near {

class Information {
 public:
  // `surprisals` are in bits, from token `first` on.
  Information(std::span<const float> surprisals, uint32_t first);

  // For want of the model, by one that learns from these tokens alone. A repeat then carries little, as it does for
  // the model.
  static Information Estimate(std::span<const Token> prompt, TokenRange range);

  [[nodiscard]] double Of(TokenRange range) const {
    return sums_.at(range.end - first_) - sums_.at(range.begin - first_);
  }

  [[nodiscard]] Neighbour Weigh(std::vector<SharedRun> runs) const;

 private:
  uint32_t first_;
  std::vector<double> sums_;  // Of the tokens before each.
};

}  // namespace kvtrie::near
