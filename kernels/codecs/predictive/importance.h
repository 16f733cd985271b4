// What an error in each token costs. Attention reads some tokens a thousand times more than others, and their KV
// shows which. Only the encoder runs this network, so it need not be the same on every machine.
#pragma once

#include <vector>

#include "kernels/codecs/predictive/span.h"

namespace kvtrie::predictive {

class Importance {
 public:
  Importance(const Coding& coding, const Span& span, TokenRange coded, uint32_t prompt_length, DType dtype);

  // Groups come in order, since each adds to what those before it have shown. A token that costs 1 gets the
  // quality's own step.
  std::vector<float> Weigh(size_t group, const ScaledSums& survey);

 private:
  Coding coding_;
  float factor_;
  uint32_t first_distance_;  // From the first coded token to the prompt's last.
  std::vector<std::array<float, kHiddenUnits>> hidden_;
};

// The level whose step suits a token of this cost.
uint8_t LevelFor(float cost);

}  // namespace kvtrie::predictive
