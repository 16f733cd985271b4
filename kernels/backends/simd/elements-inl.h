// A vector of one head's elements, to and from floats.

// How many of a head's dimensions go through vectors.
HWY_INLINE size_t VectorDims(const HeadSlot& slot) {
  return slot.plane->dim_stride == 1 ? slot.dim / kWidth * kWidth : 0;
}

// Neither of these makes a subnormal float, which the engine may have told the CPU to flush.
template <const Float8Format& kFormat>
HWY_INLINE FloatVector FromFloat8(IntVector bits) {
  constexpr float kSmallest = 1.0F / (1 << (kFormat.bias - 1 + kFormat.fraction_bits));
  const IntVector magnitude = bits & Splat(0x7F);
  const IntVector normal = hn::ShiftLeft<23 - kFormat.fraction_bits>(magnitude) + Splat((127 - kFormat.bias) << 23);
  const IntVector subnormal = hn::BitCast(Ints(), ToFloats(magnitude) * Splat(kSmallest));
  const IntVector finite = hn::IfThenElse(hn::Lt(magnitude, Splat(1 << kFormat.fraction_bits)), subnormal, normal);
  const IntVector not_finite = hn::IfThenElseZero(hn::Gt(magnitude, Splat(kFormat.largest_bits)), Splat(0xFF << 23));
  return hn::BitCast(Floats(), finite | not_finite | hn::ShiftLeft<24>(bits & Splat(0x80)));
}

template <const Float8Format& kFormat>
HWY_INLINE IntVector ToFloat8(FloatVector values) {
  constexpr int kDropped = 23 - kFormat.fraction_bits;
  constexpr float kSmallestNormal = 1.0F / (1 << (kFormat.bias - 1));
  const FloatVector magnitude = hn::Min(hn::Abs(values), Splat(kFormat.largest));
  const IntVector bits = hn::BitCast(Ints(), magnitude) - Splat((127 - kFormat.bias) << 23);
  const IntVector normal =
      HighBits<kDropped>(bits + Splat((1 << (kDropped - 1)) - 1) + (HighBits<kDropped>(bits) & Splat(1)));
  const IntVector subnormal = hn::NearestInt(magnitude * Splat((1 << kFormat.fraction_bits) / kSmallestNormal));
  return hn::IfThenElse(hn::RebindMask(Ints(), hn::Lt(magnitude, Splat(kSmallestNormal))), subnormal, normal) |
         (HighBits<24>(hn::BitCast(Ints(), values)) & Splat(0x80));
}

HWY_INLINE FloatVector LoadElements(DType dtype, const uint8_t* head, size_t dim) {
  if (dtype == DType::kFloat32) return Get(reinterpret_cast<const float*>(head) + dim);
  if (dtype == DType::kBFloat16) {
    return hn::BitCast(Floats(), hn::ShiftLeft<16>(Get(reinterpret_cast<const uint16_t*>(head) + dim)));
  }
  if (dtype == DType::kFloat8E4M3) return FromFloat8<kE4M3>(Get(head + dim));
  if (dtype == DType::kFloat8E5M2) return FromFloat8<kE5M2>(Get(head + dim));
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
  } else if (dtype == DType::kFloat8E4M3) {
    Put(ToFloat8<kE4M3>(values), head + dim);
  } else if (dtype == DType::kFloat8E5M2) {
    Put(ToFloat8<kE5M2>(values), head + dim);
  } else {
    const hn::Rebind<hwy::float16_t, Floats> halves;
    hn::StoreU(hn::DemoteTo(halves, hn::Clamp(values, Splat(-kFloat16Max), Splat(kFloat16Max))), halves,
               reinterpret_cast<hwy::float16_t*>(head) + dim);
  }
}

HWY_INLINE void LoadHead(const KvRows& kv, const HeadSlot& slot, size_t row, float* head) {
  const DType dtype = kv.dtype();
  const size_t dims = VectorDims(slot);
  const uint8_t* source = kv.At(slot, row);
  for (size_t dim = 0; dim < dims; dim += kWidth) Put(LoadElements(dtype, source, dim), head + dim);
  if (dims < slot.dim) scalar::LoadHead(kv, slot, row, dims, head);
}

HWY_INLINE void StoreHead(const float* head, const KvRows& kv, const HeadSlot& slot, size_t row) {
  const DType dtype = kv.dtype();
  const size_t dims = VectorDims(slot);
  uint8_t* target = kv.At(slot, row);
  for (size_t dim = 0; dim < dims; dim += kWidth) StoreElements(Get(head + dim), dtype, target, dim);
  if (dims < slot.dim) scalar::StoreHead(head, dims, kv, slot, row);
}
