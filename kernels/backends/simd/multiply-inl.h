// An exact product of 16-bit factors and 7-bit weights, at the speed of an 8-bit one. No library's will do, because
// every token sends its own number of columns: here rows are sorted by extent, and a tile stops where its rows do.

// Adds to each lane the products of its four unsigned weights with four signed factors.
struct PlainDot {
  static constexpr size_t kVectors = HWY_TARGET == HWY_AVX2 ? 2 : 4;
  static constexpr size_t kRows = 5;
  static constexpr bool kHasHalves = true;

  // Each lane's two 16-bit halves get two of its products each.
  static HWY_INLINE IntVector Halves(IntVector weights, IntVector factors) {
#if HWY_TARGET == HWY_AVX3
    return IntVector{_mm512_maddubs_epi16(weights.raw, factors.raw)};
#elif HWY_TARGET == HWY_AVX2
    return IntVector{_mm256_maddubs_epi16(weights.raw, factors.raw)};
#else
    const int8x16_t left = vreinterpretq_s8_s32(weights.raw);
    const int8x16_t right = vreinterpretq_s8_s32(factors.raw);
    const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)), vmull_high_s8(left, right));
    return IntVector{vreinterpretq_s32_s16(pairs)};
#endif
  }

  static HWY_INLINE void AddToHalves(IntVector weights, IntVector factors, IntVector& halves) {
    const IntVector products = Halves(weights, factors);
#if HWY_ARCH_X86
    // With the intrinsic, GCC keeps some of a tile's sums on the stack.
    asm("vpaddw %1, %0, %0" : "+v"(halves.raw) : "v"(products.raw));
#else
    halves.raw =
        vreinterpretq_s32_s16(vaddq_s16(vreinterpretq_s16_s32(halves.raw), vreinterpretq_s16_s32(products.raw)));
#endif
  }

  static HWY_INLINE IntVector Joined(IntVector halves) {
#if HWY_TARGET == HWY_AVX3
    return IntVector{_mm512_madd_epi16(halves.raw, _mm512_set1_epi16(1))};
#elif HWY_TARGET == HWY_AVX2
    return IntVector{_mm256_madd_epi16(halves.raw, _mm256_set1_epi16(1))};
#else
    return IntVector{vpaddlq_s16(vreinterpretq_s16_s32(halves.raw))};
#endif
  }

  static HWY_INLINE void Add(IntVector weights, IntVector factors, IntVector& sums) {
    sums += Joined(Halves(weights, factors));
  }
};

#if HWY_TARGET == HWY_AVX3
struct FusedDot {
  static constexpr size_t kVectors = 4;
  static constexpr size_t kRows = 6;
  static constexpr bool kHasHalves = false;

  // The intrinsic would need VNNI of the whole target, and Highway's only such target leaves out Cascade Lake.
  static HWY_INLINE void Add(IntVector weights, IntVector factors, IntVector& sums) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(weights.raw), "v"(factors.raw));
  }
};
#endif

// Writes factors[i] = 256 * high[i] + low[i] as signed bytes, with zeros up to `padded`, and returns their sum.
inline int32_t SplitFactors(std::span<const int16_t> factors, size_t padded, int8_t* HWY_RESTRICT low,
                            int8_t* HWY_RESTRICT high) {
  int32_t sum = 0;
  for (size_t index = 0; index < factors.size(); ++index) {
    sum += factors[index];
    low[index] = static_cast<int8_t>(factors[index]);
    high[index] = static_cast<int8_t>(static_cast<int16_t>(factors[index] + 128) >> 8);
  }
  std::fill(low + factors.size(), low + padded, int8_t{0});
  std::fill(high + factors.size(), high + padded, int8_t{0});
  return sum;
}

HWY_INLINE int32_t QuadAt(const int8_t* bytes, size_t quad) {
  int32_t four = 0;
  std::memcpy(&four, bytes + Weights::kQuadRows * quad, sizeof(four));
  return four;
}

// Joining halves is half of PlainDot's multiplications. Most factors are so small that a run of many quads cannot
// overflow a half, and needs one joining. A run that is shorter than this gains nothing.
inline constexpr size_t kLeastRunQuads = 4;

// Bounds what a row's two halves can hold, whatever the weights.
class HalvesBound {
 public:
  // Returns whether the halves still fit.
  bool Add(const int8_t* quad) {
    int largest = 0;
    for (size_t half = 0; half < 2; ++half) {
      const int first = quad[2 * half];
      const int second = quad[2 * half + 1];
      sum_[half] += first + second;
      magnitude_[half] += std::abs(first) + std::abs(second);
      largest = std::max(largest, magnitude_[half] + std::abs(sum_[half]));
    }
    // Weights are unsigned, so the worst is that only the factors of one sign count.
    return largest * (2 * Weights::kBias - 1) <= 2 * INT16_MAX;
  }

 private:
  std::array<int, 2> sum_{};
  std::array<int, 2> magnitude_{};
};

// A few rows whose sums stay in registers together.
template <typename Dot>
struct Tile {
  std::array<int32_t*, Dot::kRows> out{};
  std::array<int32_t, Dot::kRows> unbias{};  // Takes the weights' bias back out.
  const int8_t* low = nullptr;
  size_t quads = 0;
  size_t large_quads = 0;
  std::vector<size_t> run_ends;  // The other quads, in runs that fit the halves.
  size_t columns = 0;
  size_t first_high = 0;  // Its quads with any high byte, in the list of all tiles'.
  size_t end_high = 0;
};

template <typename Dot>
struct HighQuad {
  size_t quad = 0;
  std::array<int32_t, Dot::kRows> bytes{};
};

template <typename Dot>
HWY_NOINLINE void MultiplyTile(const Tile<Dot>& tile, size_t stride, const HighQuad<Dot>* high, const Weights& right,
                               size_t column) {
  constexpr size_t kQuadBytes = Weights::kQuadRows * Weights::kPanelColumns;
  std::array<const uint8_t*, Dot::kVectors> panels{};
  for (size_t i = 0; i < Dot::kVectors && right.rows > 0; ++i)
    panels[i] = right.data + right.OffsetOf(0, column + i * kWidth);
  // Compilers keep only plain arrays of vectors in registers.
  IntVector sums[Dot::kRows][Dot::kVectors];  // NOLINT(modernize-avoid-c-arrays)
  IntVector weights[Dot::kVectors];           // NOLINT(modernize-avoid-c-arrays)
#define KVTRIE_EACH(index, count) _Pragma("GCC unroll 8") for (size_t index = 0; (index) < (count); ++(index))
#define KVTRIE_ADD_QUAD(add, quad, factors_of_row)                                                                  \
  KVTRIE_EACH(i, Dot::kVectors) {                                                                                   \
    weights[i] = hn::BitCast(Ints(), hn::LoadU(hn::Repartition<uint8_t, Ints>(), panels[i] + (quad) * kQuadBytes)); \
  }                                                                                                                 \
  KVTRIE_EACH(row, Dot::kRows) {                                                                                    \
    const IntVector factors = Splat(factors_of_row);                                                                \
    KVTRIE_EACH(i, Dot::kVectors) Dot::add(weights[i], factors, sums[row][i]);                                      \
  }

  KVTRIE_EACH(row, Dot::kRows) KVTRIE_EACH(i, Dot::kVectors) sums[row][i] = Splat(0);
  for (size_t index = tile.first_high; index < tile.end_high; ++index) {
    KVTRIE_ADD_QUAD(Add, high[index].quad, high[index].bytes[row])
  }
  KVTRIE_EACH(row, Dot::kRows) {
    KVTRIE_EACH(i, Dot::kVectors) sums[row][i] = hn::ShiftLeft<8>(sums[row][i]) + Splat(tile.unbias[row]);
  }
  for (size_t quad = 0; quad < tile.large_quads; ++quad) {
    KVTRIE_ADD_QUAD(Add, quad, QuadAt(tile.low + row * stride, quad))
  }
  KVTRIE_EACH(row, Dot::kRows) KVTRIE_EACH(i, Dot::kVectors) Put(sums[row][i], tile.out[row] + column + i * kWidth);
  if constexpr (Dot::kHasHalves) {
    size_t quad = tile.large_quads;
    for (const size_t end : tile.run_ends) {
      KVTRIE_EACH(row, Dot::kRows) KVTRIE_EACH(i, Dot::kVectors) sums[row][i] = Splat(0);
#pragma GCC unroll 1
      for (; quad < end; ++quad) {
        KVTRIE_ADD_QUAD(AddToHalves, quad, QuadAt(tile.low + row * stride, quad))
      }
      KVTRIE_EACH(row, Dot::kRows) KVTRIE_EACH(i, Dot::kVectors) {
        int32_t* const out = tile.out[row] + column + i * kWidth;
        Put(Get(out) + Dot::Joined(sums[row][i]), out);
      }
    }
  }
#undef KVTRIE_ADD_QUAD
#undef KVTRIE_EACH
}

// The left side of a product, cut into tiles.
template <typename Dot>
class Factors {
 public:
  Factors(MatrixView<const int16_t> left, const Weights& right, std::span<const Extent> extents,
          MatrixView<int32_t> out) {
    const Extent whole = {static_cast<uint32_t>(right.rows), static_cast<uint32_t>(right.columns)};
    const auto extent = [&](size_t row) { return extents.empty() ? whole : extents[row]; };
    std::vector<size_t> order(left.rows);
    std::iota(order.begin(), order.end(), size_t{0});
    std::ranges::stable_sort(order, std::greater(),
                             [&](size_t row) { return extent(row).inner + extent(row).columns; });
    // The last tile is filled up with repeats of a row, whose sums go to a spare one.
    thread_local MatrixBuffer<int32_t> spare_buffer;
    const MatrixView<int32_t> spare = ShapeSums(spare_buffer, 1, right);
    if (!order.empty()) order.resize(RoundUp(order.size(), Dot::kRows), order.back());

    thread_local MatrixBuffer<int8_t> buffer;
    const MatrixView<int8_t> bytes = buffer.Shape(order.size() + Dot::kRows, RoundUp(right.rows, 128) + 64);
    const MatrixView<int8_t> high = bytes.Rows(order.size(), Dot::kRows);
    stride_ = bytes.stride;
    for (size_t first = 0; first < order.size(); first += Dot::kRows) {
      Tile<Dot>& tile = tiles_.emplace_back();
      const std::span rows(&order[first], Dot::kRows);
      for (const size_t row : rows) {
        tile.quads = std::max(tile.quads, RoundUp(extent(row).inner, Weights::kQuadRows) / Weights::kQuadRows);
        tile.columns = std::max<size_t>(tile.columns, extent(row).columns);
      }
      tile.low = bytes.Row(first);
      for (size_t i = 0; i < Dot::kRows; ++i) {
        const int32_t sum =
            SplitFactors({left.Row(rows[i]), extent(rows[i]).inner}, RoundUp(tile.quads, kWidth) * Weights::kQuadRows,
                         bytes.Row(first + i), high.Row(i));
        tile.unbias[i] = static_cast<int32_t>(int64_t{-Weights::kBias} * sum);
        tile.out[i] = first + i < left.rows ? out.Row(rows[i]) : spare.data;
      }
      FindRuns(tile);
      ListHighQuads(high, tile);
    }
  }

  // Weights are the larger side, so each strip of them is read from memory once and meets every tile.
  void Times(const Weights& right) const {
    constexpr size_t kStrip = Dot::kVectors * kWidth;
    for (size_t first = 0; first < right.columns; first += Weights::kColumnUnit) {
      for (const Tile<Dot>& tile : tiles_) {
        for (size_t column = first; column < std::min(first + Weights::kColumnUnit, tile.columns); column += kStrip)
          MultiplyTile(tile, stride_, high_.data(), right, column);
      }
    }
  }

 private:
  // From the end, where the factors are smallest.
  void FindRuns(Tile<Dot>& tile) const {
    for (tile.large_quads = tile.quads; Dot::kHasHalves;) {
      const size_t end = tile.large_quads;
      size_t first = 0;
      for (size_t row = 0; row < Dot::kRows; ++row) {
        HalvesBound bound;
        size_t quad = end;
        while (quad > first && bound.Add(tile.low + row * stride_ + (quad - 1) * Weights::kQuadRows)) --quad;
        first = quad;
      }
      if (end - first < kLeastRunQuads) break;
      tile.run_ends.push_back(end);
      tile.large_quads = first;
    }
    std::ranges::reverse(tile.run_ends);
  }

  void ListHighQuads(MatrixView<const int8_t> high, Tile<Dot>& tile) {
    tile.first_high = high_.size();
    for (size_t first = 0; first < tile.quads; first += kWidth) {
      IntVector any = Splat(0);
      for (size_t row = 0; row < Dot::kRows; ++row)
        any |=
            hn::BitCast(Ints(), hn::LoadU(hn::Repartition<int8_t, Ints>(), high.Row(row) + Weights::kQuadRows * first));
      for (uint32_t bits = LaneBits(Ints(), hn::Ne(any, Splat(0))); bits != 0; bits &= bits - 1) {
        HighQuad<Dot>& listed = high_.emplace_back();
        listed.quad = first + static_cast<size_t>(std::countr_zero(bits));
        for (size_t row = 0; row < Dot::kRows; ++row) listed.bytes[row] = QuadAt(high.Row(row), listed.quad);
      }
    }
    tile.end_high = high_.size();
  }

  std::vector<Tile<Dot>> tiles_;
  std::vector<HighQuad<Dot>> high_;
  size_t stride_ = 0;
};

template <typename Dot>
void Multiply(MatrixView<const int16_t> left, const Weights& right, std::span<const Extent> extents,
              MatrixView<int32_t> out) {
  Factors<Dot>(left, right, extents, out).Times(right);
}
