#include "kernels/codecs/predictive/importance.h"

#include <algorithm>
#include <cmath>

#include "kernels/backends/elements.h"
#include "kernels/backends/history.h"
#include "kernels/codecs/predictive/costs.h"

namespace kvtrie::predictive {

Importance::Importance(const Coding& coding, const Span& span, TokenRange coded, uint32_t prompt_length, DType dtype)
    : coding_(coding),
      factor_(CostFactor(coding.promised, dtype)),
      first_distance_(prompt_length - 1 - coded.begin),
      hidden_(coded.size()) {
  const ScaledMatrix& by_token = coding.span->token_importance;
  MatrixBuffer<int32_t> buffer;
  const MatrixView<int32_t> sums = ShapeSums(buffer, span.features().rows, by_token.weights);
  coding.backend->Multiply(span.features(), by_token.weights, {}, sums);
  for (uint32_t row = 0; row < coded.size(); ++row) {
    const float position = std::log2(static_cast<float>(std::min(coded.begin + row, kLastWeighedPosition)));
    for (size_t unit = 0; unit < kHiddenUnits; ++unit) {
      hidden_[row][unit] = static_cast<float>(sums.Row(span.row_of_token()[row])[unit]) * by_token.scale[unit] +
                           position * coding.span->position_importance[unit];
    }
  }
}

std::vector<float> Importance::Weigh(size_t group, const ScaledSums& survey) {
  const GroupImportance& model = coding_.model(group).importance;
  std::vector<float> costs(hidden_.size());
  for (size_t row = 0; row < hidden_.size(); ++row) {
    const float energy = std::log2(survey.row_scale[row] * kResidualRms);
    float octaves = model.offset;
    for (size_t unit = 0; unit < kHiddenUnits; ++unit) {
      hidden_[row][unit] += scalar::Scaled(survey, row, unit) + energy * model.energy[unit] + model.bias[unit];
      octaves += std::max(hidden_[row][unit], 0.0F) * model.output[unit];
    }
    costs[row] = factor_ * (std::exp2(scalar::Bounded(octaves, kMostOctaves)) + model.floor) *
                 model.by_distance[std::min(first_distance_ - row, model.by_distance.size() - 1)];
  }
  return costs;
}

uint8_t LevelFor(float cost) {
  const auto octaves = static_cast<int>(std::nearbyint(scalar::Bounded(std::log2(cost), kLevels)));
  return static_cast<uint8_t>(std::clamp(octaves + kUnitLevel, 0, kLevels - 1));
}

}  // namespace kvtrie::predictive
