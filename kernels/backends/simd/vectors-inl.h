// Vector types and widening loads. Like the other -inl.h files, simd_backend.cpp includes it once for each target.

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 16>;
using Ints = hn::RebindToSigned<Floats>;
using Unsigneds = hn::RebindToUnsigned<Floats>;
using FloatVector = hn::Vec<Floats>;
using IntVector = hn::Vec<Ints>;

// Every target that we build has vectors of a fixed size.
inline constexpr size_t kWidth = hn::MaxLanes(Floats());
static_assert(rans::kLanes % kWidth == 0);

HWY_INLINE IntVector Splat(int32_t value) { return hn::Set(Ints(), value); }
HWY_INLINE FloatVector Splat(float value) { return hn::Set(Floats(), value); }

HWY_INLINE FloatVector Get(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE IntVector Get(const int32_t* from) { return hn::LoadU(Ints(), from); }

template <typename Narrow>
HWY_INLINE IntVector Get(const Narrow* from) {
  return hn::PromoteTo(Ints(), hn::LoadU(hn::Rebind<Narrow, Ints>(), from));
}

HWY_INLINE void Put(FloatVector values, float* to) { hn::StoreU(values, Floats(), to); }
HWY_INLINE void Put(IntVector values, int32_t* to) { hn::StoreU(values, Ints(), to); }

// Saturates.
template <typename Narrow>
HWY_INLINE void Put(IntVector values, Narrow* to) {
  const hn::Rebind<Narrow, Ints> narrow;
  hn::StoreU(hn::DemoteTo(narrow, values), narrow, to);
}

HWY_INLINE FloatVector ToFloats(IntVector values) { return hn::ConvertTo(Floats(), values); }

// Rounds toward zero.
HWY_INLINE IntVector ToInts(FloatVector values) { return hn::ConvertTo(Ints(), values); }

HWY_INLINE float Total(FloatVector values) { return hn::GetLane(hn::SumOfLanes(Floats(), values)); }

template <int kBits>
HWY_INLINE IntVector HighBits(IntVector values) {
  return hn::BitCast(Ints(), hn::ShiftRight<kBits>(hn::BitCast(Unsigneds(), values)));
}

// One bit for each lane, the first lane lowest.
template <typename Tag>
HWY_INLINE uint32_t LaneBits(Tag tag, hn::Mask<Tag> mask) {
  std::array<uint8_t, 8> bytes{};
  hn::StoreMaskBits(tag, mask, bytes.data());
  return static_cast<uint32_t>(std::bit_cast<uint64_t>(bytes));
}

HWY_INLINE FloatVector Scaled(const ScaledSums& values, size_t row, size_t column) {
  return ToFloats(Get(values.sums.Row(row) + column)) * Splat(values.row_scale[row]) *
         Get(values.column_scale + column);
}
