#include "kernels/codecs/predictive/span.h"

#include <algorithm>

namespace kvtrie::predictive {
namespace {

// Kept between frames, since fresh pages cost more than filling them.
struct SpanWorkspace {
  MatrixBuffer<int16_t> features;
  MatrixBuffer<int16_t> chained;
  MatrixBuffer<int32_t> predicted;
  MatrixBuffer<int32_t> chain_sums;
  std::vector<MatrixBuffer<int16_t>> symbols;
};

SpanWorkspace& ThreadSpanWorkspace() {
  thread_local SpanWorkspace workspace;
  return workspace;
}

// Finds the latest earlier token that ends the longest repeat, counting up to kMatchLengths - 1 tokens.
void FindMatch(std::span<const Token> tokens, uint32_t row, TokenPlan& plan) {
  constexpr uint32_t kLongest = kMatchLengths - 1;
  for (uint32_t earlier = row; earlier-- > 0 && plan.match_length < kLongest;) {
    uint32_t length = 0;
    while (length < kLongest && length <= earlier && tokens[earlier - length] == tokens[row - length]) ++length;
    if (length > plan.match_length) {
      plan.match = earlier;
      plan.match_length = length;
    }
  }
}

}  // namespace

MatrixView<int16_t> ShapeSymbols(const Coding& coding, size_t group, std::span<const TokenHeader> headers) {
  std::vector<MatrixBuffer<int16_t>>& buffers = ThreadSpanWorkspace().symbols;
  buffers.resize(std::max(buffers.size(), coding.groups()));
  uint32_t widest = 0;
  for (const TokenHeader& header : headers) widest = std::max(widest, coding.Columns(group, header));
  return buffers[group].Shape(headers.size(), widest);
}

Span::Span(const Coding& coding, const KvSlice& slice, TokenRange coded, std::span<const Token> ids)
    : coding_(coding),
      kv_(*slice.geometry, *slice.view, slice.part, coded),
      first_column_(coding.groups() + 1),
      first_chained_(coding.groups() + 1),
      plans_(ids.size()),
      row_of_token_(ids.size()) {
  kv_.PrepareRotations(coding.profile->WithRope(*slice.geometry));
  for (size_t group = 0; group < coding.groups(); ++group) {
    first_column_[group + 1] = first_column_[group] + static_cast<uint32_t>(coding.model(group).mean.size());
    first_chained_[group + 1] = first_chained_[group] + coding.model(group).chained_columns;
  }
  SpanWorkspace& workspace = ThreadSpanWorkspace();
  chained_ = workspace.chained.Shape(ids.size(), first_chained_.back());

  // About half of a block's tokens are repeats, and those reuse the prediction of their match.
  const MatrixView<const int8_t> table = coding.profile->token_features();
  features_ = workspace.features.Shape(ids.size(), table.columns).Rows(0, 0);
  for (uint32_t row = 0; row < ids.size(); ++row) {
    FindMatch(ids, row, plans_[row]);
    if (plans_[row].match_length > 0) {
      row_of_token_[row] = row_of_token_[plans_[row].match];
    } else {
      row_of_token_[row] = static_cast<uint32_t>(features_.rows);
      std::copy_n(table.Row(ids[row]), table.columns, features_.Row(features_.rows++));
    }
  }
}

KvRows Span::RowsOf(size_t group) const { return kv_.Columns(first_column_[group], first_column_[group + 1]); }

Prediction Span::Predict(size_t group) {
  const GroupModel& model = coding_.model(group);
  const MatrixView<int32_t> sums = ShapeSums(ThreadSpanWorkspace().predicted, features_.rows, model.predictor.weights);
  coding_.backend->Multiply(features_, model.predictor.weights, {}, sums);
  return {sums, row_of_token_.data(), model.predictor.scale.data(), model.mean.data()};
}

CoefficientPlan Span::Begin(size_t group, std::span<const TokenHeader> headers) {
  const Weights& chain = coding_.model(group).chain;
  std::vector<Extent> extents(plans_.size());
  for (size_t row = 0; row < plans_.size(); ++row) {
    plans_[row].columns = coding_.Columns(group, headers[row]);
    plans_[row].quarter = kQuarterTicks.at(headers[row].level);
    extents[row] = {static_cast<uint32_t>(chain.rows), plans_[row].columns};
  }
  const MatrixView<int32_t> sums = ShapeSums(ThreadSpanWorkspace().chain_sums, plans_.size(), chain);
  coding_.backend->Multiply(chained_.ColumnsFrom(first_chained_[group] - chain.rows), chain, extents, sums);
  return {plans_, coding_.tuning(group).taps, sums, coding_.tuning(group).chain_scale.data()};
}

void Span::Finish(size_t group, MatrixView<const int16_t> quarters) {
  if (group + 1 == coding_.groups()) return;
  const std::span<const float> gains = coding_.tuning(group).chain_gain;
  coding_.backend->Chain(plans_, quarters, gains.data(),
                         chained_.ColumnsFrom(first_chained_[group]).FirstColumns(gains.size()));
}

}  // namespace kvtrie::predictive
