// Between a view's pages and rows of residuals: the cast, the scale, RoPE and the token's prediction.

HWY_INLINE void Rotate(const RotationTable& table, size_t row, float direction, float* head) {
  const size_t pairs = table.pairs();
  const bool neighbours = table.rope().pairing == RopePairing::kNeighbours;
  const float* cosines = table.Cosines(row);
  size_t pair = 0;
  for (; pair + kWidth <= pairs; pair += kWidth) {
    FloatVector x = Get(head + pair);
    FloatVector y = Get(head + pairs + pair);
    if (neighbours) hn::LoadInterleaved2(Floats(), head + 2 * pair, x, y);
    const FloatVector cosine = Get(cosines + pair);
    const FloatVector sine = Splat(direction) * Get(cosines + pairs + pair);
    const FloatVector turned_x = hn::NegMulAdd(y, sine, x * cosine);
    const FloatVector turned_y = hn::MulAdd(x, sine, y * cosine);
    if (neighbours) {
      hn::StoreInterleaved2(turned_x, turned_y, Floats(), head + 2 * pair);
    } else {
      Put(turned_x, head + pair);
      Put(turned_y, head + pairs + pair);
    }
  }
  if (pair < pairs) scalar::Rotate(table, row, direction, pair, head);
}

HWY_INLINE void ScaleHead(const HeadSlot& slot, float factor, float* head) {
  size_t dim = 0;
  for (; dim + kWidth <= slot.dim; dim += kWidth) Put(Get(head + dim) * Splat(factor), head + dim);
  scalar::ScaleHead(slot, factor, dim, head);
}

HWY_INLINE FloatVector Predicted(const Prediction& prediction, const int32_t* sums, size_t column) {
  return hn::MulAdd(ToFloats(Get(sums + column)), Get(prediction.scale + column), Get(prediction.mean + column));
}

// Heads lie a power of two apart in most layouts, so one token's all fall in the same cache sets, and they are too
// many for the prefetcher. Going head by head through a few tokens at a time makes long runs instead.
inline constexpr size_t kTileRows = 16;

inline void LoadTile(const KvRows& kv, size_t first, MatrixView<float> tile) {
  for (const HeadSlot slot : kv.slots()) {
    for (size_t row = first; row < first + tile.rows; ++row) {
      float* head = tile.Row(row - first) + slot.column;
      LoadHead(kv, slot, row, head);
      if (slot.scale != 1) ScaleHead(slot, slot.scale, head);
      if (slot.rotation != nullptr) Rotate(*slot.rotation, row, scalar::kUndoRope, head);
    }
  }
}

inline void StoreTile(MatrixView<float> tile, const KvRows& kv, size_t first) {
  for (const HeadSlot slot : kv.slots()) {
    for (size_t row = first; row < first + tile.rows; ++row) {
      float* head = tile.Row(row - first) + slot.column;
      if (slot.rotation != nullptr) Rotate(*slot.rotation, row, scalar::kApplyRope, head);
      if (slot.scale != 1) ScaleHead(slot, 1 / slot.scale, head);
      StoreHead(head, kv, slot, row);
    }
  }
}

// The rows from `first` on. They are padded by a cache line, so that they do not share sets either.
inline MatrixView<float> TileAt(const KvRows& kv, size_t first) {
  thread_local MatrixBuffer<float> buffer;
  return buffer.Shape(std::min<size_t>(kTileRows, kv.rows() - first), kv.width() + 16).FirstColumns(kv.width());
}

// Turns a row into its scaled residual, and returns the sum of that one's squares. The structs come by value here and
// below: vector stores may alias anything, which would reload their fields.
inline float SubtractPrediction(const Prediction prediction, const float* input_scale, size_t row,
                                std::span<float> values) {
  const int32_t* predicted = prediction.sums.Row(prediction.row_of_token[row]);
  FloatVector squares = Splat(0.0F);
  size_t column = 0;
  for (; column + kWidth <= values.size(); column += kWidth) {
    const FloatVector residual =
        (Get(&values[column]) - Predicted(prediction, predicted, column)) * Get(input_scale + column);
    Put(residual, &values[column]);
    squares = hn::MulAdd(residual, residual, squares);
  }
  float energy = Total(squares);
  for (; column < values.size(); ++column) {
    values[column] = (values[column] - scalar::Predicted(prediction, row, column)) * input_scale[column];
    energy += values[column] * values[column];
  }
  return energy;
}

inline void Round(std::span<const float> values, float gain, int16_t* out) {
  size_t column = 0;
  for (; column + kWidth <= values.size(); column += kWidth)
    Put(hn::NearestInt(Get(&values[column]) * Splat(gain)), out + column);
  for (; column < values.size(); ++column) out[column] = static_cast<int16_t>(std::nearbyint(values[column] * gain));
}

inline void AddPrediction(const ScaledSums residuals, const Prediction prediction, size_t row,
                          std::span<float> values) {
  const int32_t* predicted = prediction.sums.Row(prediction.row_of_token[row]);
  size_t column = 0;
  for (; column + kWidth <= values.size(); column += kWidth) {
    Put(Scaled(residuals, row, column) + Predicted(prediction, predicted, column), &values[column]);
  }
  for (; column < values.size(); ++column) {
    values[column] = scalar::Scaled(residuals, row, column) + scalar::Predicted(prediction, row, column);
  }
}

inline bool GatherResiduals(const KvRows& kv, const Prediction& prediction, const float* input_scale,
                            MatrixView<int16_t> out, float* row_scale) {
  for (size_t first = 0; first < kv.rows(); first += kTileRows) {
    const MatrixView<float> tile = TileAt(kv, first);
    LoadTile(kv, first, tile);
    for (size_t row = first; row < first + tile.rows; ++row) {
      const std::span values(tile.Row(row - first), tile.columns);
      const float energy = SubtractPrediction(prediction, input_scale, row, values);
      if (!std::isfinite(energy)) return false;
      row_scale[row] = ResidualScale(energy, kv.width());
      Round(values, 1 / row_scale[row], out.Row(row));
    }
  }
  return true;
}

inline void ScatterRows(const ScaledSums& residuals, const Prediction& prediction, const KvRows& kv) {
  for (size_t first = 0; first < kv.rows(); first += kTileRows) {
    const MatrixView<float> tile = TileAt(kv, first);
    for (size_t row = 0; row < tile.rows; ++row)
      AddPrediction(residuals, prediction, first + row, {tile.Row(row), tile.columns});
    StoreTile(tile, kv, first);
  }
}
