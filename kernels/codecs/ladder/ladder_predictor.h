// Predicts a frame's planes in turn, each from its tokens and from the planes before it, in integers alone.
#pragma once

#include <span>
#include <vector>

#include "kernels/backends/backend.h"
#include "kernels/format/profile.h"

namespace kvtrie::ladder {

// Planes count from the model's first: a layer's keys, then its values. They must come in order.
class Predictor {
 public:
  // The ids lie inside the vocabulary, and `width` is that of all the frame's planes.
  Predictor(const Backend& backend, const Profile& profile, const Geometry& geometry, uint32_t first_position,
            std::span<const Token> ids, size_t width);

  // The expected values in the plane's units, with RoPE applied. They are valid until the next call.
  MatrixView<const int32_t> Predict(size_t plane);

  // Takes the plane's true values in the same units, and spoils them.
  void Learn(size_t plane, MatrixView<int32_t> fixed);

 private:
  void Turn(size_t plane, int direction, MatrixView<int32_t> fixed) const;

  const Backend* backend_;
  const Profile* profile_;
  const Geometry* geometry_;
  uint32_t first_position_;
  std::span<const Token> ids_;
  MatrixView<int16_t> context_;
  size_t known_ = 0;  // The columns of the context so far.
  MatrixBuffer<int16_t> factors_;
  MatrixBuffer<int32_t> sums_;
  MatrixBuffer<int32_t> expected_;
};

}  // namespace kvtrie::ladder
