#include "kernels/codecs/predictive/stand_ins.h"

#include <algorithm>

#include "kernels/backends/elements.h"
#include "kernels/backends/history.h"

namespace kvtrie::predictive {
namespace {

// Each has a score for the whole vocabulary.
constexpr size_t kScoredAtOnce = 30;

// A row for each stand-in, from its values in the span's first group. It fails if one is not finite.
Result<MatrixView<int16_t>> Signatures(const Coding& coding, const KvSlice& slice, std::span<const StandIn> stand_ins,
                                       MatrixBuffer<int16_t>& buffer) {
  const GroupModel& model = coding.model(0);
  KvRows kv(*slice.geometry, *slice.view, coding.PartOf(0, *slice.geometry), Coded(slice.range));
  kv.PrepareRotations(coding.profile->WithRope(*slice.geometry));
  const std::vector<int32_t> no_sums(kv.width());
  const std::vector<uint32_t> first_row(kv.rows());
  const Prediction mean = {{no_sums.data(), 1, kv.width()}, first_row.data(), model.mean.data(), model.mean.data()};
  MatrixBuffer<int16_t> residual_buffer;
  const MatrixView<int16_t> residuals = residual_buffer.Shape(kv.rows(), kv.width());
  std::vector<float> row_scale(kv.rows());
  if (!coding.backend->GatherResiduals(kv, mean, model.input_scale.data(), residuals, row_scale.data())) {
    return Invalid("the KV holds a value that is not finite");
  }

  const ScaledMatrix& signature = coding.span->signature;
  MatrixBuffer<int32_t> sum_buffer;
  const MatrixView<int32_t> sums = ShapeSums(sum_buffer, kv.rows(), signature.weights);
  coding.backend->Multiply(residuals, signature.weights, {}, sums);
  const MatrixView<int16_t> signatures = buffer.Shape(stand_ins.size(), kSignatureUnits);
  for (size_t index = 0; index < stand_ins.size(); ++index) {
    for (size_t unit = 0; unit < kSignatureUnits; ++unit) {
      const float value = scalar::Scaled({sums, row_scale.data(), signature.scale.data()}, stand_ins[index].row, unit);
      signatures.Row(index)[unit] = static_cast<int16_t>(std::nearbyint(scalar::Bounded(value, kMaxQuarters)));
    }
  }
  return signatures;
}

}  // namespace

std::vector<StandIn> ListStandIns(const Profile& profile, const KvSlice& slice) {
  const TokenRange coded = Coded(slice.range);
  std::vector<StandIn> stand_ins;
  for (uint32_t token = coded.begin; token < coded.end; ++token) {
    const auto holds = [token](TokenRange range) { return range.begin <= token && token < range.end; };
    if (slice.prompt[token] >= profile.token_features().rows || std::ranges::any_of(slice.unknown_ids, holds))
      stand_ins.push_back({.row = token - coded.begin});
  }
  return stand_ins;
}

Result<std::vector<StandIn>> ChooseStandIns(const Coding& coding, const KvSlice& slice) {
  std::vector<StandIn> stand_ins = ListStandIns(*coding.profile, slice);
  if (stand_ins.empty()) return stand_ins;

  MatrixBuffer<int16_t> signature_buffer;
  const Result<MatrixView<int16_t>> signatures = Signatures(coding, slice, stand_ins, signature_buffer);
  KVTRIE_RETURN_IF_ERROR(signatures.status());
  MatrixBuffer<int32_t> score_buffer;
  for (size_t first = 0; first < stand_ins.size(); first += kScoredAtOnce) {
    const size_t count = std::min(kScoredAtOnce, stand_ins.size() - first);
    const MatrixView<int32_t> scores = ShapeSums(score_buffer, count, coding.span->token_signatures);
    coding.backend->Multiply(signatures->Rows(first, count), coding.span->token_signatures, {}, scores);
    for (size_t row = 0; row < count; ++row)
      stand_ins[first + row].id =
          static_cast<Token>(coding.backend->FindBest(scores.Row(row), coding.span->token_penalty));
  }
  return stand_ins;
}

}  // namespace kvtrie::predictive
