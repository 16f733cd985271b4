// The steps of the predictive codec for one layer group of one segment, over any back end.
#pragma once

#include <span>
#include <vector>

#include "kernels/backend/backend.h"
#include "kernels/codecs/codec.h"
#include "kernels/format/profile.h"

namespace kvtrie::predictive {

// What is known of one coded token before its symbols.
struct TokenHeader {
  uint8_t level = 0;
  uint8_t energy = 0;

  [[nodiscard]] int32_t table_offset() const { return level + energy; }
  [[nodiscard]] int16_t symbol() const { return static_cast<int16_t>(level * kEnergies + energy); }
};

// KV becomes symbols by Analyse and a stream by WriteStream; ReadStream and Synthesise lead back.
// Its matrices lie in a workspace of the calling thread, so a thread may have only one at a time.
class Frame {
 public:
  // Works on tokens `coded` of the slice, which must be one of the profile's groups. All must outlive it.
  Frame(const Backend& backend, const Profile& profile, Quality quality, size_t group, const KvSlice& slice,
        TokenRange coded);

  // Fails for a token outside the profile's vocabulary, or KV that is not finite or is far out of range.
  Status Analyse();
  void WriteStream(Bytes& out);

  // The stream holds `stored_tokens` tokens, of which this frame takes the first.
  Status ReadStream(ByteSpan bytes, uint32_t stored_tokens);
  Status Synthesise();

  [[nodiscard]] std::span<const TokenHeader> headers() const { return headers_; }
  [[nodiscard]] CoefficientPlan plan() const { return {plans_, tuning_->taps}; }

  // A row is valid for as many columns as its token sends.
  [[nodiscard]] MatrixView<const int16_t> symbols() const { return symbols_; }

  // After Analyse: the coefficients before quantisation, in quarters of each token's step.
  [[nodiscard]] const ScaledSums& coefficients() const { return coefficients_; }

 private:
  // Tokens in a row that share a level, and so one product.
  struct Run {
    size_t first = 0;
    size_t count = 0;
    size_t columns = 0;
  };

  void PlanTokens();
  Result<Prediction> Predict();
  void ClassifyEnergy(const Run& run);
  void AppendSymbolRows(std::vector<rans::Row>& rows) const;
  [[nodiscard]] float QuarterStep(size_t row) const;
  [[nodiscard]] MatrixView<int16_t> quarters() const { return factors_.ColumnsFrom(kRefinedColumns); }

  const Backend* backend_;
  const Profile* profile_;
  const GroupModel* model_;
  const QualityTuning* quality_;
  const GroupTuning* tuning_;
  uint32_t first_token_;
  uint32_t prompt_length_;
  std::span<const Token> tokens_;
  KvRows kv_;

  std::vector<TokenHeader> headers_;
  std::vector<TokenPlan> plans_;
  std::vector<Run> runs_;
  std::vector<uint32_t> row_of_token_;
  std::vector<float> row_scale_;
  MatrixView<int16_t> symbols_;
  MatrixView<int16_t> factors_;  // What the synthesis multiplies: the refinements, then the quarters.
  ScaledSums coefficients_;
};

}  // namespace kvtrie::predictive
