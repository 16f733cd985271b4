#include "kernels/codecs/predictive/encoder.h"

#include <algorithm>
#include <cmath>

#include "kernels/backends/elements.h"
#include "kernels/codecs/predictive/costs.h"
#include "kernels/codecs/predictive/importance.h"

namespace kvtrie::predictive {
namespace {

// Compares a token's symbols with what their columns usually hold, so that it gets tables of the right width.
class EnergyClassifier {
 public:
  EnergyClassifier(const Coding& coding, size_t group) : coding_(coding), group_(group) {}

  uint8_t Classify(const TokenHeader& header, const int16_t* symbols) {
    Level& level = levels_.at(header.level);
    if (level.weights.empty()) level = Measure(header);
    const float energy = coding_.backend->WeighEnergy(symbols, level.weights) / level.usual;
    return static_cast<uint8_t>(std::clamp<float>(std::round(2 * std::log2(energy)) + kUsualEnergy, 0, kEnergies - 1));
  }

 private:
  struct Level {
    std::vector<float> weights;
    float usual = 0;
  };

  [[nodiscard]] Level Measure(const TokenHeader& header) const {
    std::array<float, kSpreads> weights{};
    for (int spread = 0; spread < kSpreads; ++spread) {
      const auto octaves = static_cast<float>(spread - kUnitSpread + 2 * (header.level - kUnitLevel)) / 2;
      weights.at(static_cast<size_t>(spread)) = 1 / (std::exp2(octaves) + kVarianceFloor);
    }
    Level level = {std::vector<float>(coding_.Columns(group_, header))};
    for (size_t column = 0; column < level.weights.size(); ++column) {
      level.weights[column] = weights[coding_.tuning(group_).spread[column]];
      level.usual += 1 - kVarianceFloor * level.weights[column];
    }
    return level;
  }

  Coding coding_;
  size_t group_;
  std::array<Level, kLevels> levels_;
};

class Encoder {
 public:
  Encoder(const Coding& coding, const KvSlice& slice, std::span<const Token> ids, const Guard& guard)
      : coding_(coding),
        guard_(&guard),
        element_bits_(8 * ElementBytes(slice.view->dtype)),
        span_(coding, slice, Coded(slice.range), ids),
        importance_(coding, span_, Coded(slice.range), static_cast<uint32_t>(slice.prompt.size()), slice.view->dtype),
        row_scale_(ids.size()) {}

  Status AddGroup(size_t group, const Observer& observe) {
    thread_local MatrixBuffer<int16_t> residual_buffer;
    thread_local MatrixBuffer<int16_t> quarter_buffer;
    const GroupModel& model = coding_.model(group);
    const size_t rows = row_scale_.size();
    const MatrixView<int16_t> residuals = residual_buffer.Shape(rows, model.mean.size());
    if (!coding_.backend->GatherResiduals(span_.RowsOf(group), span_.Predict(group), model.input_scale.data(),
                                          residuals, row_scale_.data())) {
      return Invalid("the KV holds a value that is not finite");
    }
    const ScaledSums survey = Survey(model, residuals);
    std::vector<float> costs = importance_.Weigh(group, survey);

    GroupSymbols& coded = attempt_.groups.emplace_back();
    coded.headers.resize(rows);
    for (size_t row = 0; row < rows; ++row) coded.headers[row].level = LevelFor(guard_->Raised(costs[row]));
    coded.symbols = ShapeSymbols(coding_, group, coded.headers);
    const CoefficientPlan plan = span_.Begin(group, coded.headers);
    const ScaledSums coefficients = Transform(model, residuals, plan);
    const MatrixView<int16_t> quarters = quarter_buffer.Shape(rows, coded.symbols.columns);
    std::vector<float> errors(rows);
    coding_.backend->Quantise(plan, coefficients, coded.symbols, quarters, errors.data());
    span_.Finish(group, quarters);

    EnergyClassifier classifier(coding_, group);
    for (uint32_t row = 0; row < rows; ++row) {
      coded.headers[row].energy = classifier.Classify(coded.headers[row], coded.symbols.Row(row));
      errors[row] = WholeError(model, survey, row, plan.tokens[row], errors[row]);
      Account(group, row, costs[row], errors[row]);
    }
    shared_error_ += SharedError(survey, plan.tokens, costs);
    if (observe) observe({group, plan, coefficients, &coded, costs, errors, quarters});
    return {};
  }

  Attempt Finish() {
    attempt_.excess = Excess::Of(error_, shared_error_, allowed_);
    return std::move(attempt_);
  }

 private:
  ScaledSums Survey(const GroupModel& model, MatrixView<const int16_t> residuals) const {
    thread_local MatrixBuffer<int32_t> buffer;
    const MatrixView<int32_t> sums = ShapeSums(buffer, residuals.rows, model.survey.weights);
    coding_.backend->Multiply(residuals, model.survey.weights, {}, sums);
    return {sums, row_scale_.data(), model.survey.scale.data()};
  }

  ScaledSums Transform(const GroupModel& model, MatrixView<const int16_t> residuals, const CoefficientPlan& plan) {
    thread_local MatrixBuffer<int32_t> buffer;
    std::vector<Extent> extents(residuals.rows);
    quarter_scale_.resize(residuals.rows);
    for (size_t row = 0; row < residuals.rows; ++row) {
      extents[row] = {static_cast<uint32_t>(residuals.columns), plan.tokens[row].columns};
      quarter_scale_[row] = row_scale_[row] / coding_.Quarter(plan.tokens[row]);
    }
    const MatrixView<int32_t> sums = ShapeSums(buffer, residuals.rows, model.analysis.weights);
    coding_.backend->Multiply(residuals, model.analysis.weights, extents, sums);
    return {sums, quarter_scale_.data(), model.analysis.scale.data()};
  }

  // Adds to the rounding error what the dropped columns held, and the noise of the weights.
  [[nodiscard]] float WholeError(const GroupModel& model, const ScaledSums& survey, size_t row, const TokenPlan& token,
                                 float squared_quarters) const {
    float error = squared_quarters * coding_.Quarter(token) * coding_.Quarter(token);
    for (size_t probe = 0; kHiddenUnits + probe < survey.sums.columns; ++probe) {
      const float sample = scalar::Scaled(survey, row, kHiddenUnits + probe);
      error += sample * sample * (probe * rans::kLanes < token.columns ? model.rounding_noise[probe] : kDroppedWeight);
    }
    return error / (coding_.quality->step * coding_.quality->step);
  }

  // The part of what was dropped that all tokens have in common, summed over them.
  [[nodiscard]] float SharedError(const ScaledSums& survey, std::span<const TokenPlan> tokens,
                                  std::span<const float> costs) const {
    float between_tokens = 0;
    for (size_t probe = 0; kHiddenUnits + probe < survey.sums.columns; ++probe) {
      float sum = 0;
      for (size_t row = 0; row < tokens.size(); ++row) {
        if (probe * rans::kLanes < tokens[row].columns || costs[row] == 0) continue;
        const float sample = scalar::Scaled(survey, row, kHiddenUnits + probe) / coding_.quality->step;
        between_tokens += 2 * sum * sample;
        sum += sample;
      }
    }
    return std::max(between_tokens, 0.0F) / static_cast<float>(tokens.size() + kDoubtTokens);
  }

  // A row whose error is worth more than all its bits is stored as it is.
  void Account(size_t group, uint32_t row, float& cost, float error) {
    const auto bits = static_cast<float>(coding_.model(group).mean.size() * element_bits_);
    if (!(guard_->Raised(cost) * error <= kErrorPerBit * bits)) {
      attempt_.exact_rows.push_back({.group = group, .row = row});
      cost = 0;
      return;
    }
    error_ += cost * error;
    allowed_ += cost * coding_.tuning(group).allowed_error[LevelFor(cost)];
  }

  Coding coding_;
  const Guard* guard_;
  size_t element_bits_;
  Span span_;
  Importance importance_;
  std::vector<float> row_scale_;
  std::vector<float> quarter_scale_;
  Attempt attempt_;
  double error_ = 0;
  double shared_error_ = 0;
  double allowed_ = 0;
};

}  // namespace

Result<Attempt> Analyse(const Coding& coding, const KvSlice& slice, std::span<const StandIn> stand_ins,
                        const Guard& guard, const Observer& observe) {
  const std::vector<Token> ids = IdsOf(slice, Coded(slice.range), stand_ins);
  Encoder encoder(coding, slice, ids, guard);
  for (size_t group = 0; group < coding.groups(); ++group) KVTRIE_RETURN_IF_ERROR(encoder.AddGroup(group, observe));
  return encoder.Finish();
}

}  // namespace kvtrie::predictive
