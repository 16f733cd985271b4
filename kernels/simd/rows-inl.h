// Between a view's pages and rows of residuals: the cast, RoPE and the token's prediction.

// How many of a head's dimensions go through vectors.
HWY_INLINE size_t VectorDims(const HeadSlot& slot) {
  return slot.plane->dim_stride == 1 ? slot.dim / kWidth * kWidth : 0;
}

HWY_INLINE FloatVector LoadElements(DType dtype, const uint8_t* head, size_t dim) {
  if (dtype == DType::kFloat32) return Get(reinterpret_cast<const float*>(head) + dim);
  if (dtype == DType::kBFloat16) {
    return hn::BitCast(Floats(), hn::ShiftLeft<16>(Get(reinterpret_cast<const uint16_t*>(head) + dim)));
  }
  const hn::Rebind<hwy::float16_t, Floats> halves;
  return hn::PromoteTo(Floats(), hn::LoadU(halves, reinterpret_cast<const hwy::float16_t*>(head) + dim));
}

HWY_INLINE void StoreElements(FloatVector values, DType dtype, uint8_t* head, size_t dim) {
  if (dtype == DType::kFloat32) {
    Put(values, reinterpret_cast<float*>(head) + dim);
  } else if (dtype == DType::kBFloat16) {
    // Highway's own conversion truncates.
    const IntVector bits = hn::BitCast(Ints(), values);
    Put(HighBits<16>(bits + Splat(0x7FFF) + (HighBits<16>(bits) & Splat(1))), reinterpret_cast<uint16_t*>(head) + dim);
  } else {
    const hn::Rebind<hwy::float16_t, Floats> halves;
    hn::StoreU(hn::DemoteTo(halves, hn::Clamp(values, Splat(-kFloat16Max), Splat(kFloat16Max))), halves,
               reinterpret_cast<hwy::float16_t*>(head) + dim);
  }
}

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

HWY_INLINE FloatVector Predicted(const Prediction& prediction, const int32_t* sums, size_t column) {
  return hn::MulAdd(ToFloats(Get(sums + column)), Get(prediction.scale + column), Get(prediction.mean + column));
}

inline void LoadRow(const KvRows& kv, size_t row, float* values) {
  const DType dtype = kv.dtype();
  for (const HeadSlot& slot : kv.slots()) {
    const uint8_t* source = kv.At(slot, row);
    float* head = values + slot.column;
    const size_t dims = VectorDims(slot);
    for (size_t dim = 0; dim < dims; dim += kWidth) Put(LoadElements(dtype, source, dim), head + dim);
    if (dims < slot.dim) scalar::LoadHead(kv, slot, row, dims, head);
    if (slot.rotation != nullptr) Rotate(*slot.rotation, row, scalar::kUndoRope, head);
  }
}

inline void StoreRow(float* values, const KvRows& kv, size_t row) {
  const DType dtype = kv.dtype();
  for (const HeadSlot& slot : kv.slots()) {
    uint8_t* target = kv.At(slot, row);
    float* head = values + slot.column;
    if (slot.rotation != nullptr) Rotate(*slot.rotation, row, scalar::kApplyRope, head);
    const size_t dims = VectorDims(slot);
    for (size_t dim = 0; dim < dims; dim += kWidth) StoreElements(Get(head + dim), dtype, target, dim);
    if (dims < slot.dim) scalar::StoreHead(head, dims, kv, slot, row);
  }
}

// The structs come by value here and below: vector stores may alias anything, which would reload their fields.
inline bool GatherResiduals(const KvRows& kv, const Prediction prediction, const float* input_scale,
                            MatrixView<int16_t> out, float* row_scale) {
  std::vector<float> buffer(kv.width());
  float* values = buffer.data();
  const size_t width = kv.width();
  const size_t whole = width / kWidth * kWidth;
  for (size_t row = 0; row < kv.rows(); ++row) {
    LoadRow(kv, row, values);
    const int32_t* predicted = prediction.sums.Row(prediction.row_of_token[row]);
    FloatVector squares = Splat(0.0F);
    for (size_t column = 0; column < whole; column += kWidth) {
      const FloatVector residual =
          (Get(values + column) - Predicted(prediction, predicted, column)) * Get(input_scale + column);
      Put(residual, values + column);
      squares = hn::MulAdd(residual, residual, squares);
    }
    float energy = Total(squares);
    for (size_t column = whole; column < width; ++column) {
      values[column] = (values[column] - scalar::Predicted(prediction, row, column)) * input_scale[column];
      energy += values[column] * values[column];
    }
    if (!std::isfinite(energy)) return false;

    row_scale[row] = ResidualScale(energy, kv.width());
    const float gain = 1 / row_scale[row];
    int16_t* rounded = out.Row(row);
    for (size_t column = 0; column < whole; column += kWidth) {
      Put(hn::NearestInt(Get(values + column) * Splat(gain)), rounded + column);
    }
    for (size_t column = whole; column < width; ++column) {
      rounded[column] = static_cast<int16_t>(std::nearbyint(values[column] * gain));
    }
  }
  return true;
}

inline void ScatterRows(const ScaledSums residuals, const Prediction prediction, const KvRows& kv) {
  std::vector<float> buffer(kv.width());
  float* values = buffer.data();
  const size_t width = kv.width();
  for (size_t row = 0; row < kv.rows(); ++row) {
    const int32_t* predicted = prediction.sums.Row(prediction.row_of_token[row]);
    size_t column = 0;
    for (; column + kWidth <= width; column += kWidth) {
      Put(Scaled(residuals, row, column) + Predicted(prediction, predicted, column), values + column);
    }
    for (; column < width; ++column) {
      values[column] = scalar::Scaled(residuals, row, column) + scalar::Predicted(prediction, row, column);
    }
    StoreRow(values, kv, row);
  }
}
