// One head's elements, to and from floats. The SIMD back end uses these for what does not fill a vector.
#pragma once

#include <cstdint>

#include "common/base/dtype.h"
#include "kernels/backends/backend.h"

namespace kvtrie::scalar {

// Reads dimensions [first, slot.dim) of one head into head[first...].
inline void LoadHead(const KvRows& kv, const HeadSlot& slot, size_t row, size_t first, float* head) {
  const int64_t stride = slot.plane->dim_stride * static_cast<int64_t>(ElementBytes(kv.dtype()));
  const uint8_t* start = kv.At(slot, row);
  for (size_t dim = first; dim < slot.dim; ++dim) {
    head[dim] = LoadElement(kv.dtype(), start + static_cast<int64_t>(dim) * stride);
  }
}

inline void StoreHead(const float* head, size_t first, const KvRows& kv, const HeadSlot& slot, size_t row) {
  const int64_t stride = slot.plane->dim_stride * static_cast<int64_t>(ElementBytes(kv.dtype()));
  uint8_t* start = kv.At(slot, row);
  for (size_t dim = first; dim < slot.dim; ++dim) {
    StoreElement(head[dim], kv.dtype(), start + static_cast<int64_t>(dim) * stride);
  }
}

// Multiplies dimensions [first, slot.dim) of one head.
inline void ScaleHead(const HeadSlot& slot, float factor, size_t first, float* head) {
  for (size_t dim = first; dim < slot.dim; ++dim) head[dim] *= factor;
}

inline constexpr float kApplyRope = 1;
inline constexpr float kUndoRope = -1;

// Turns the pairs from `first` on.
inline void Rotate(const RotationTable& table, size_t row, float direction, size_t first, float* head) {
  const bool neighbours = table.rope().pairing == RopePairing::kNeighbours;
  for (size_t pair = first; pair < table.pairs(); ++pair) {
    float& x = head[neighbours ? 2 * pair : pair];
    float& y = head[neighbours ? 2 * pair + 1 : pair + table.pairs()];
    const float cosine = table.Cosines(row)[pair];
    const float sine = direction * table.Sines(row)[pair];
    const float turned_x = x * cosine - y * sine;
    y = y * cosine + x * sine;
    x = turned_x;
  }
}

inline float Predicted(const Prediction& prediction, size_t row, size_t column) {
  return prediction.mean[column] +
         static_cast<float>(prediction.sums.Row(prediction.row_of_token[row])[column]) * prediction.scale[column];
}

inline float Scaled(const ScaledSums& values, size_t row, size_t column) {
  return static_cast<float>(values.sums.Row(row)[column]) * values.row_scale[row] * values.column_scale[column];
}

}  // namespace kvtrie::scalar
