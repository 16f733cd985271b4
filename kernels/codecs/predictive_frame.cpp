#include "kernels/codecs/predictive_frame.h"

#include <algorithm>
#include <cmath>

namespace kvtrie::predictive {
namespace {

// About 14 MiB for a group 4,096 values wide. Kept between frames, since fresh pages cost more than filling them.
struct Workspace {
  MatrixBuffer<int16_t> features;
  MatrixBuffer<int32_t> predicted;
  MatrixBuffer<int16_t> residuals;
  MatrixBuffer<int32_t> sums;
  MatrixBuffer<int16_t> symbols;
  MatrixBuffer<int16_t> factors;
};

Workspace& ThreadWorkspace() {
  thread_local Workspace workspace;
  return workspace;
}

// The headers of a segment's tokens, padded with zeros to whole steps of the stream.
class HeaderRow {
 public:
  explicit HeaderRow(size_t tokens)
      : count_(static_cast<uint32_t>((tokens + rans::kLanes - 1) / rans::kLanes * rans::kLanes)) {}

  int16_t& operator[](size_t token) { return symbols_.at(token); }
  rans::Row row() { return {symbols_.data(), kNoSpread.data(), kHeaderTable, count_}; }

 private:
  static constexpr std::array<uint8_t, kBlockTokens> kNoSpread{};

  std::array<int16_t, kBlockTokens> symbols_{};
  uint32_t count_;
};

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

Frame::Frame(const Backend& backend, const Profile& profile, Quality quality, size_t group, const KvSlice& slice,
             TokenRange coded)
    : backend_(&backend),
      profile_(&profile),
      model_(&profile.groups()[group]),
      quality_(&profile.tuning(quality)),
      tuning_(&quality_->groups[group]),
      first_token_(coded.begin),
      prompt_length_(static_cast<uint32_t>(slice.prompt.size())),
      tokens_(slice.prompt.subspan(coded.begin, coded.size())),
      kv_(*slice.geometry, *slice.view, slice.part, coded),
      headers_(coded.size()),
      row_scale_(coded.size()) {
  kv_.PrepareRotations();
}

Status Frame::Analyse() {
  for (uint32_t row = 0; row < headers_.size(); ++row)
    headers_[row].level = profile_->LevelAt(first_token_ + row, prompt_length_);
  PlanTokens();
  const Result<Prediction> prediction = Predict();
  KVTRIE_RETURN_IF_ERROR(prediction.status());

  Workspace& workspace = ThreadWorkspace();
  const MatrixView<int16_t> residuals = workspace.residuals.Shape(kv_.rows(), kv_.width());
  if (!backend_->GatherResiduals(kv_, *prediction, model_->input_scale.data(), residuals, row_scale_.data())) {
    return Invalid("the KV holds a value that is not finite");
  }
  const MatrixView<int32_t> sums = workspace.sums.Shape(kv_.rows(), symbols_.columns);
  for (const Run& run : runs_) {
    backend_->Multiply(residuals.Rows(run.first, run.count), model_->analysis.weights.FirstColumns(run.columns),
                       sums.Rows(run.first, run.count));
  }
  for (size_t row = 0; row < kv_.rows(); ++row) row_scale_[row] /= QuarterStep(row);
  coefficients_ = {sums, row_scale_.data(), model_->analysis.scale.data()};
  if (!backend_->Quantise(plan(), coefficients_, symbols_, quarters())) {
    return Invalid("the KV lies far outside what the profile was calibrated on");
  }
  for (const Run& run : runs_) ClassifyEnergy(run);
  return {};
}

void Frame::WriteStream(Bytes& out) {
  HeaderRow headers(headers_.size());
  for (size_t row = 0; row < headers_.size(); ++row) headers[row] = headers_[row].symbol();
  std::vector<rans::Row> rows = {headers.row()};
  AppendSymbolRows(rows);
  backend_->EncodeSymbols(quality_->tables, rows).AppendTo(out);
}

Status Frame::ReadStream(ByteSpan bytes, uint32_t stored_tokens) {
  Result<rans::Cursor> cursor = rans::Cursor::Open(bytes);
  KVTRIE_RETURN_IF_ERROR(cursor.status());
  HeaderRow headers(stored_tokens);
  backend_->DecodeSymbols(quality_->tables, *cursor, std::array{headers.row()});
  for (size_t row = 0; row < headers_.size(); ++row) {
    if (headers[row] < 0 || headers[row] >= kLevels * kEnergies) return Damaged("a token's header is out of range");
    headers_[row] = {static_cast<uint8_t>(headers[row] / kEnergies), static_cast<uint8_t>(headers[row] % kEnergies)};
  }
  PlanTokens();
  std::vector<rans::Row> rows;
  AppendSymbolRows(rows);
  backend_->DecodeSymbols(quality_->tables, *cursor, rows);
  if (cursor->overran() || (headers_.size() == stored_tokens && !cursor->finished())) {
    return Damaged("the entropy stream does not end with its symbols");
  }
  return {};
}

Status Frame::Synthesise() {
  const Result<Prediction> prediction = Predict();
  KVTRIE_RETURN_IF_ERROR(prediction.status());
  backend_->Dequantise(plan(), symbols_, quarters());
  backend_->Shrink(quarters().FirstColumns(kRefinedColumns), factors_.FirstColumns(kRefinedColumns));
  const MatrixView<int32_t> sums = ThreadWorkspace().sums.Shape(kv_.rows(), kv_.width());
  for (const Run& run : runs_) {
    const size_t inner = kRefinedColumns + run.columns;
    backend_->Multiply(factors_.Rows(run.first, run.count).FirstColumns(inner),
                       model_->synthesis.weights.Rows(0, inner), sums.Rows(run.first, run.count));
  }
  for (size_t row = 0; row < kv_.rows(); ++row) row_scale_[row] = QuarterStep(row);
  backend_->ScatterRows({sums, row_scale_.data(), model_->synthesis.scale.data()}, *prediction, kv_);
  return {};
}

void Frame::PlanTokens() {
  size_t widest = 0;
  for (uint32_t row = 0; row < headers_.size(); ++row) {
    const uint8_t level = headers_[row].level;
    TokenPlan plan = {.columns = static_cast<uint32_t>(tuning_->columns_by_level[level]),
                      .sixteenths = kStepSixteenths.at(level)};
    FindMatch(tokens_, row, plan);
    plans_.push_back(plan);
    if (row == 0 || level != headers_[row - 1].level) runs_.push_back({.first = row, .columns = plan.columns});
    ++runs_.back().count;
    widest = std::max<size_t>(widest, plan.columns);
  }
  symbols_ = ThreadWorkspace().symbols.Shape(kv_.rows(), widest);
  factors_ = ThreadWorkspace().factors.Shape(kv_.rows(), kRefinedColumns + widest);
}

// About half of a block's tokens are repeats, and those reuse the row of their match.
Result<Prediction> Frame::Predict() {
  const MatrixView<const int8_t> table = profile_->token_features();
  Workspace& workspace = ThreadWorkspace();
  const MatrixView<int16_t> features = workspace.features.Shape(tokens_.size(), table.columns);
  uint32_t distinct = 0;
  for (size_t row = 0; row < tokens_.size(); ++row) {
    if (tokens_[row] >= table.rows) return Invalid("a token id lies outside the profile's vocabulary of ", table.rows);
    if (plans_[row].match_length > 0) {
      row_of_token_.push_back(row_of_token_[plans_[row].match]);
    } else {
      std::copy_n(table.Row(tokens_[row]), table.columns, features.Row(distinct));
      row_of_token_.push_back(distinct++);
    }
  }
  const MatrixView<int32_t> sums = workspace.predicted.Shape(distinct, kv_.width());
  if (distinct > 0) backend_->Multiply(features.Rows(0, distinct), model_->predictor.weights, sums);
  return Prediction{sums, row_of_token_.data(), model_->predictor.scale.data(), model_->mean.data()};
}

// Compares each token's symbols with what their columns usually hold, so that it gets tables of the right width.
void Frame::ClassifyEnergy(const Run& run) {
  // Keeps columns that are nearly always zero from ruling the comparison.
  constexpr float kVarianceFloor = 0.25F;
  std::array<float, kSpreads> variances{};
  for (int spread = 0; spread < kSpreads; ++spread) {
    variances.at(static_cast<size_t>(spread)) =
        std::exp2(static_cast<float>(spread + headers_[run.first].level - kUnitSpread) / 2);
  }
  std::vector<float> weights(run.columns);
  float usual = 0;
  for (size_t column = 0; column < run.columns; ++column) {
    const float variance = variances[tuning_->spread[column]];
    weights[column] = 1 / (variance + kVarianceFloor);
    usual += variance * weights[column];
  }
  std::vector<float> energies(run.count);
  backend_->WeighEnergy(symbols_.Rows(run.first, run.count).FirstColumns(run.columns), weights.data(), energies.data());
  for (size_t index = 0; index < run.count; ++index) {
    const float energy = std::round(2 * std::log2(energies[index] / usual)) + kUsualEnergy;
    headers_[run.first + index].energy = static_cast<uint8_t>(std::clamp<float>(energy, 0, kEnergies - 1));
  }
}

void Frame::AppendSymbolRows(std::vector<rans::Row>& rows) const {
  for (size_t row = 0; row < plans_.size(); ++row) {
    rows.push_back({symbols_.Row(row), tuning_->spread.data(), headers_[row].table_offset(), plans_[row].columns});
  }
}

float Frame::QuarterStep(size_t row) const {
  return quality_->step * static_cast<float>(plans_[row].sixteenths) / (kStepSixteenths[0] * kQuartersPerStep);
}

}  // namespace kvtrie::predictive
