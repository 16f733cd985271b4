// The codecs tokens and token_ids store no KV. Their views hold the model's odds of each token.
#pragma once

#include "client/core/extension.h"
#include "kernels/codecs/tokens/replay.h"

namespace kvtrie {

class ReplayExtension final : public Extension {
 public:
  [[nodiscard]] const Geometry* view_geometry() const override { return &OddsGeometry(); }

  [[nodiscard]] Status CheckRank(const Rank& rank) const override {
    if (rank.tensor_width == 1 && rank.layers.empty()) return {};
    return Invalid("the codecs tokens and token_ids replay the whole model, so they take no rank");
  }

  [[nodiscard]] Status CheckView(const KvView& view) const override {
    return view.gpu ? Invalid("the odds of tokens must lie in the host's memory") : Status();
  }
};

}  // namespace kvtrie
