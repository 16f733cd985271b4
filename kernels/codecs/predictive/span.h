// What the encoder and the decoder of one frame both work out, group after group.
#pragma once

#include <span>
#include <vector>

#include "kernels/backends/backend.h"
#include "kernels/codecs/codec.h"
#include "kernels/format/profile.h"

namespace kvtrie::predictive {

// All that a frame is coded by.
struct Coding {
  const Backend* backend = nullptr;
  const Profile* profile = nullptr;
  const SpanModel* span = nullptr;
  const QualityTuning* quality = nullptr;
  Quality promised = Quality::kHigh;  // Whose tuning that is.

  [[nodiscard]] size_t groups() const { return span->group_end - span->group_begin; }

  // Groups count from the span's first.
  [[nodiscard]] const GroupModel& model(size_t group) const { return profile->groups()[span->group_begin + group]; }
  [[nodiscard]] const GroupTuning& tuning(size_t group) const { return quality->groups[span->group_begin + group]; }

  [[nodiscard]] uint32_t Columns(size_t group, const TokenHeader& header) const {
    return static_cast<uint32_t>(tuning(group).columns_by_level[header.level]);
  }

  [[nodiscard]] Part PartOf(size_t group, const Geometry& geometry) const {
    return geometry.Layers(model(group).layer_begin, model(group).layer_end);
  }

  // The size of a quarter, in the units of the coefficients.
  [[nodiscard]] float Quarter(const TokenPlan& token) const {
    return quality->step * static_cast<float>(token.quarter) / kTicksPerStep;
  }
};

// One group of a frame, between the entropy coder and the transform.
struct GroupSymbols {
  std::vector<TokenHeader> headers;
  MatrixView<int16_t> symbols;  // A row is valid for as many columns as its token sends.
};

// Room for the symbols that the headers call for, in a workspace of the calling thread.
MatrixView<int16_t> ShapeSymbols(const Coding& coding, size_t group, std::span<const TokenHeader> headers);

// The tokens of a segment that are predicted. Attention leans on a sequence's first token far more than on any other,
// so that one is coded apart.
inline TokenRange Coded(TokenRange range) { return {std::max(range.begin, 1U), range.end}; }

// Its matrices lie in a workspace of the calling thread, so a thread may have only one at a time.
class Span {
 public:
  // There is an id inside the profile's vocabulary for each token of `coded`.
  Span(const Coding& coding, const KvSlice& slice, TokenRange coded, std::span<const Token> ids);

  [[nodiscard]] KvRows RowsOf(size_t group) const;

  // The features of each distinct token, and which of those each token is.
  [[nodiscard]] MatrixView<const int16_t> features() const { return features_; }
  [[nodiscard]] std::span<const uint32_t> row_of_token() const { return row_of_token_; }

  // What the tokens' ids say of a group's rows. It is valid until the next call.
  Prediction Predict(size_t group);

  // Groups come in order, each ended by Finish. The plan is valid until then.
  CoefficientPlan Begin(size_t group, std::span<const TokenHeader> headers);
  void Finish(size_t group, MatrixView<const int16_t> quarters);

 private:
  Coding coding_;
  KvRows kv_;
  std::vector<uint32_t> first_column_;   // Of each group, in a row of the span.
  std::vector<uint32_t> first_chained_;  // The same in `chained_`.
  std::vector<TokenPlan> plans_;
  std::vector<uint32_t> row_of_token_;
  MatrixView<int16_t> features_;
  MatrixView<int16_t> chained_;
};

}  // namespace kvtrie::predictive
