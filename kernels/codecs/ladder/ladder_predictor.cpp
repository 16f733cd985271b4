#include "kernels/codecs/ladder/ladder_predictor.h"

#include <algorithm>

namespace kvtrie::ladder {
namespace {

MatrixView<int16_t> ShapeContext(size_t rows, size_t width) {
  thread_local MatrixBuffer<int16_t> buffer;
  return buffer.Shape(rows, width);
}

}  // namespace

Predictor::Predictor(const Backend& backend, const Profile& profile, const Geometry& geometry, uint32_t first_position,
                     std::span<const Token> ids, size_t width)
    : backend_(&backend),
      profile_(&profile),
      geometry_(&profile.WithRope(geometry)),
      first_position_(first_position),
      ids_(ids),
      context_(ShapeContext(ids.size(), width)) {}

MatrixView<const int32_t> Predictor::Predict(size_t plane) {
  const PlaneModel& model = profile_->exact().planes[plane];
  const MatrixView<const int8_t> table = profile_->token_features();
  const size_t context = model.weights.rows - table.columns;
  const MatrixView<int16_t> factors = factors_.Shape(ids_.size(), model.weights.rows);
  for (size_t row = 0; row < ids_.size(); ++row) {
    std::copy_n(table.Row(ids_[row]), table.columns, factors.Row(row));
    std::copy_n(context_.Row(row) + known_ - context, context, factors.Row(row) + table.columns);
  }
  const MatrixView<int32_t> sums = ShapeSums(sums_, ids_.size(), model.weights);
  backend_->Multiply(factors, model.weights, {}, sums);
  const MatrixView<int32_t> expected = expected_.Shape(ids_.size(), sums.columns);
  for (size_t row = 0; row < ids_.size(); ++row) backend_->ladder().Expect(model, sums.Row(row), expected.Row(row));
  Turn(plane, 1, expected);
  return expected;
}

void Predictor::Learn(size_t plane, MatrixView<int32_t> fixed) {
  Turn(plane, -1, fixed);
  for (size_t row = 0; row < ids_.size(); ++row)
    backend_->ladder().Remember(profile_->exact().planes[plane], fixed.Row(row), context_.Row(row) + known_);
  known_ += fixed.columns;
}

void Predictor::Turn(size_t plane, int direction, MatrixView<int32_t> fixed) const {
  constexpr uint32_t kQuarterTurn = 1U << 30;
  constexpr int kDropped = 32 - kPhaseBits;
  const std::span<const int32_t> turns = profile_->exact().planes[plane].turns;
  if (turns.empty()) return;
  const LayerGeometry& layer = geometry_->layers[plane / 2];
  const size_t apart = layer.rope.pairing == RopePairing::kNeighbours ? 1 : turns.size();
  const std::span<const int16_t> table = profile_->exact().sines;
  std::vector<int32_t> cosines(turns.size());
  std::vector<int32_t> sines(turns.size());
  for (uint32_t row = 0; row < fixed.rows; ++row) {
    for (size_t pair = 0; pair < turns.size(); ++pair) {
      const uint32_t phase = (first_position_ + row) * static_cast<uint32_t>(turns[pair]) + (1U << (kDropped - 1));
      cosines[pair] = table[(phase + kQuarterTurn) >> kDropped];
      sines[pair] = direction * table[phase >> kDropped];
    }
    backend_->ladder().Turn(cosines, sines.data(), apart, layer.key_dim, {fixed.Row(row), fixed.columns});
  }
}

}  // namespace kvtrie::ladder
