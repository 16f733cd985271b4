#include "kernels/backends/scalar/scalar_backend.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/backends/elements.h"
#include "kernels/backends/history.h"
#include "kernels/backends/scalar/byte_steps.h"
#include "kernels/backends/scalar/rans_coder.h"
#include "kernels/backends/scalar/turbo_steps.h"
#include "kernels/format/ladder_steps.h"

namespace kvtrie {
namespace scalar {
namespace {

#include "kernels/backends/scalar/ladder_ops-inl.h"

class Reference final : public Backend {
 public:
  [[nodiscard]] std::string_view name() const override { return "scalar"; }

  [[nodiscard]] const ByteOps& bytes() const override { return ReferenceByteOps(); }
  [[nodiscard]] const TurboOps& turbo() const override { return ReferenceTurboOps(); }
  [[nodiscard]] const LadderOps& ladder() const override { return ladder_; }

  void LoadSlot(const KvRows& kv, const HeadSlot& slot, size_t first, MatrixView<float> rows) const override {
    for (size_t row = 0; row < rows.rows; ++row) LoadHead(kv, slot, first + row, 0, rows.Row(row));
  }

  void StoreSlot(MatrixView<const float> rows, const KvRows& kv, const HeadSlot& slot, size_t first) const override {
    for (size_t row = 0; row < rows.rows; ++row) StoreHead(rows.Row(row), 0, kv, slot, first + row);
  }

  void Multiply(MatrixView<const int16_t> left, const Weights& right, std::span<const Extent> extents,
                MatrixView<int32_t> out) const override {
    for (size_t row = 0; row < left.rows; ++row) {
      const size_t depth = extents.empty() ? right.rows : extents[row].inner;
      for (size_t column = 0; column < (extents.empty() ? right.columns : extents[row].columns); ++column) {
        int64_t sum = 0;
        for (size_t inner = 0; inner < depth; ++inner) sum += int64_t{left.Row(row)[inner]} * right.At(inner, column);
        out.Row(row)[column] = static_cast<int32_t>(sum);
      }
    }
  }

  [[nodiscard]] size_t FindBest(const int32_t* sums, std::span<const int32_t> penalty) const override {
    size_t best = 0;
    for (size_t index = 1; index < penalty.size(); ++index) {
      if (sums[index] - penalty[index] > sums[best] - penalty[best]) best = index;
    }
    return best;
  }

  bool GatherResiduals(const KvRows& kv, const Prediction& prediction, const float* input_scale,
                       MatrixView<int16_t> out, float* row_scale) const override {
    std::vector<float> values(kv.width());
    for (size_t row = 0; row < kv.rows(); ++row) {
      for (const HeadSlot& slot : kv.slots()) {
        LoadHead(kv, slot, row, 0, &values[slot.column]);
        ScaleHead(slot, slot.scale, 0, &values[slot.column]);
        if (slot.rotation != nullptr) Rotate(*slot.rotation, row, kUndoRope, 0, &values[slot.column]);
      }
      float energy = 0;
      for (size_t column = 0; column < values.size(); ++column) {
        values[column] = (values[column] - Predicted(prediction, row, column)) * input_scale[column];
        energy += values[column] * values[column];
      }
      if (!std::isfinite(energy)) return false;
      row_scale[row] = ResidualScale(energy, kv.width());
      for (size_t column = 0; column < values.size(); ++column) {
        out.Row(row)[column] = static_cast<int16_t>(std::nearbyint(values[column] / row_scale[row]));
      }
    }
    return true;
  }

  void ScatterRows(const ScaledSums& residuals, const Prediction& prediction, const KvRows& kv) const override {
    std::vector<float> values(kv.width());
    for (size_t row = 0; row < kv.rows(); ++row) {
      for (size_t column = 0; column < values.size(); ++column) {
        values[column] = Scaled(residuals, row, column) + Predicted(prediction, row, column);
      }
      for (const HeadSlot& slot : kv.slots()) {
        if (slot.rotation != nullptr) Rotate(*slot.rotation, row, kApplyRope, 0, &values[slot.column]);
        ScaleHead(slot, 1 / slot.scale, 0, &values[slot.column]);
        StoreHead(&values[slot.column], 0, kv, slot, row);
      }
    }
  }

  void Quantise(const CoefficientPlan& plan, const ScaledSums& coefficients, MatrixView<int16_t> symbols,
                MatrixView<int16_t> quarters, float* errors) const override {
    History history(plan, quarters.columns);
    for (size_t row = 0; row < plan.tokens.size(); ++row) {
      errors[row] = 0;
      for (size_t column = 0; column < plan.tokens[row].columns; ++column) {
        const float coefficient = Scaled(coefficients, row, column);
        const int32_t guess = history.Guess(row, column);
        const float steps =
            (Bounded(coefficient, predictive::kMaxQuarters) - static_cast<float>(guess)) / predictive::kQuartersPerStep;
        const auto symbol = static_cast<int16_t>(std::nearbyint(steps));
        symbols.Row(row)[column] = symbol;
        const int16_t rebuilt = quarters.Row(row)[column] = history.Record(row, column, guess, symbol);
        const float error = coefficient - static_cast<float>(rebuilt);
        errors[row] += error * error;
      }
    }
  }

  void Dequantise(const CoefficientPlan& plan, MatrixView<const int16_t> symbols,
                  MatrixView<int16_t> quarters) const override {
    History history(plan, quarters.columns);
    for (size_t row = 0; row < plan.tokens.size(); ++row) {
      for (size_t column = 0; column < plan.tokens[row].columns; ++column)
        quarters.Row(row)[column] = history.Record(row, column, history.Guess(row, column), symbols.Row(row)[column]);
    }
  }

  void Chain(std::span<const TokenPlan> tokens, MatrixView<const int16_t> quarters, const float* gains,
             MatrixView<int16_t> out) const override {
    for (size_t row = 0; row < tokens.size(); ++row) {
      for (size_t column = 0; column < out.columns; ++column) {
        const int32_t ticks = column < tokens[row].columns ? quarters.Row(row)[column] * tokens[row].quarter : 0;
        out.Row(row)[column] = static_cast<int16_t>(Rescaled(ticks, gains[column], predictive::kMaxChained));
      }
    }
  }

  void Shrink(MatrixView<const int16_t> quarters, MatrixView<int16_t> out) const override {
    constexpr int kBits = predictive::kRefinementBits;
    for (size_t row = 0; row < out.rows; ++row) {
      for (size_t column = 0; column < out.columns; ++column) {
        out.Row(row)[column] = static_cast<int16_t>((quarters.Row(row)[column] + (1 << (kBits - 1))) >> kBits);
      }
    }
  }

  [[nodiscard]] float WeighEnergy(const int16_t* symbols, std::span<const float> weights) const override {
    float energy = 0;
    for (size_t column = 0; column < weights.size(); ++column) {
      const float symbol = symbols[column];
      energy += weights[column] * symbol * symbol;
    }
    return energy;
  }

  [[nodiscard]] rans::Stream EncodeSymbols(const rans::Tables& tables, std::span<const rans::Row> rows) const override {
    return scalar::EncodeSymbols(tables, rows);
  }

  void DecodeSymbols(const rans::Tables& tables, rans::Cursor& cursor, std::span<const rans::Row> rows) const override {
    scalar::DecodeSymbols(tables, cursor, rows);
  }

 private:
  LadderSteps ladder_;
};

}  // namespace
}  // namespace scalar

const Backend& ScalarBackend() {
  static const scalar::Reference kBackend;
  return kBackend;
}

}  // namespace kvtrie
