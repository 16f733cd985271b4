// The arithmetic that codecs are made of. The scalar back end defines each operation.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>
#include <string_view>

#include "kernels/backends/byte_ops.h"
#include "kernels/backends/kv_rows.h"
#include "kernels/backends/ladder_ops.h"
#include "kernels/backends/turbo_ops.h"
#include "kernels/format/matrix.h"
#include "kernels/format/predictive.h"
#include "kernels/format/rans.h"
#include "kernels/format/weights.h"

namespace kvtrie {

// Real numbers as an integer product left them: element (r, c) is sums(r, c) * row_scale[r] * column_scale[c].
struct ScaledSums {
  MatrixView<const int32_t> sums;
  const float* row_scale = nullptr;
  const float* column_scale = nullptr;
};

// The expected KV of each token: mean[c] + sums(row_of_token[t], c) * scale[c]. Equal tokens share a row.
struct Prediction {
  MatrixView<const int32_t> sums;
  const uint32_t* row_of_token = nullptr;
  const float* scale = nullptr;
  const float* mean = nullptr;
};

// How much of a product one row takes part in.
struct Extent {
  uint32_t inner = 0;    // Its factors from here on count as zero.
  uint32_t columns = 0;  // Its sums from here on may be left as anything.
};

// Room for a product. The gap between rows also keeps them out of each other's cache sets.
inline MatrixView<int32_t> ShapeSums(MatrixBuffer<int32_t>& buffer, size_t rows, const Weights& right) {
  return buffer.Shape(rows, right.columns, right.padded_columns() + Weights::kPanelColumns);
}

// How one token's coefficients are quantised and guessed.
struct TokenPlan {
  uint32_t columns = 0;  // How many it sends: a multiple of rans::kLanes. Matrices hold anything in its other columns.
  int32_t quarter = 0;   // Of its step, in ticks.
  uint32_t match = 0;    // The earlier row that ends the longest repeat of the tokens up to this one.
  uint32_t match_length = 0;
};

struct CoefficientPlan {
  std::span<const TokenPlan> tokens;
  MatrixView<const int8_t> taps;         // [match length * kContexts + context, column]
  MatrixView<const int32_t> chain_sums;  // Times chain_scale, the prediction from earlier groups in ticks.
  const float* chain_scale = nullptr;
};

// Residuals are rounded to integers of this root mean square, which leaves all but a few inside eight bits.
inline constexpr float kResidualRms = 28;
inline constexpr float kFaintestRms = 1e-12F;

// Stateless, so any thread may call. Integer results are the same on every back end; real ones differ by rounding.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;

  [[nodiscard]] virtual const ByteOps& bytes() const = 0;
  [[nodiscard]] virtual const TurboOps& turbo() const = 0;
  [[nodiscard]] virtual const LadderOps& ladder() const = 0;

  // Between a slot's rows from `first` on and floats. RoPE is left as it is, and the scale is not applied.
  virtual void LoadSlot(const KvRows& kv, const HeadSlot& slot, size_t first, MatrixView<float> rows) const = 0;
  virtual void StoreSlot(MatrixView<const float> rows, const KvRows& kv, const HeadSlot& slot, size_t first) const = 0;

  // out = left * right modulo 2^32, for factors within kMaxQuarters. It is fast where nearly all fit 8 bits. `out`
  // comes from ShapeSums. `extents` has one for each row, or none for the whole product.
  virtual void Multiply(MatrixView<const int16_t> left, const Weights& right, std::span<const Extent> extents,
                        MatrixView<int32_t> out) const = 0;

  // The first index at which sums[i] - penalty[i] is largest.
  [[nodiscard]] virtual size_t FindBest(const int32_t* sums, std::span<const int32_t> penalty) const = 0;

  // Applies each slot's scale, undoes RoPE, subtracts the prediction, multiplies by `input_scale`, and rounds each row
  // to integers that `row_scale` turns back. False if a value is not finite.
  [[nodiscard]] virtual bool GatherResiduals(const KvRows& kv, const Prediction& prediction, const float* input_scale,
                                             MatrixView<int16_t> out, float* row_scale) const = 0;

  // Adds the prediction, applies RoPE, divides by each slot's scale, and stores the rows in the view's dtype.
  virtual void ScatterRows(const ScaledSums& residuals, const Prediction& prediction, const KvRows& kv) const = 0;

  // Turns coefficients, in quarters of each token's step, into symbols, and into the quarters that Dequantise will
  // make of those. Each token's squared error, in quarters, goes to `errors`. It rounds to the nearest: a dead zone
  // would lower the squared error for its bits, but raise the KL.
  virtual void Quantise(const CoefficientPlan& plan, const ScaledSums& coefficients, MatrixView<int16_t> symbols,
                        MatrixView<int16_t> quarters, float* errors) const = 0;

  virtual void Dequantise(const CoefficientPlan& plan, MatrixView<const int16_t> symbols,
                          MatrixView<int16_t> quarters) const = 0;

  // What later groups are predicted from: the first columns in ticks, times their gains. Unsent ones become zero.
  virtual void Chain(std::span<const TokenPlan> tokens, MatrixView<const int16_t> quarters, const float* gains,
                     MatrixView<int16_t> out) const = 0;

  // out = quarters >> kRefinementBits, rounded half up. Both have kRefinedColumns columns.
  virtual void Shrink(MatrixView<const int16_t> quarters, MatrixView<int16_t> out) const = 0;

  // The sum over c of weights[c] * symbols[c]^2. There is a multiple of rans::kLanes of them.
  [[nodiscard]] virtual float WeighEnergy(const int16_t* symbols, std::span<const float> weights) const = 0;

  [[nodiscard]] virtual rans::Stream EncodeSymbols(const rans::Tables& tables,
                                                   std::span<const rans::Row> rows) const = 0;

  // Decodes the next rows. It stops early, inside its buffers, once the cursor has overrun.
  virtual void DecodeSymbols(const rans::Tables& tables, rans::Cursor& cursor,
                             std::span<const rans::Row> rows) const = 0;
};

// What turns a row of integers with root mean square kResidualRms back into one with this sum of squares.
inline float ResidualScale(float sum_of_squares, uint32_t width) {
  return std::max(std::sqrt(sum_of_squares / static_cast<float>(width)), kFaintestRms) / kResidualRms;
}

}  // namespace kvtrie
