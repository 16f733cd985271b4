// An exact product of 16-bit values and 7-bit weights, at the speed of an 8-bit one. The values are clamped to a
// byte for the library's GEMM, and the few that lost something are made up for one by one.

struct Excess {
  const int8_t* weights;
  int32_t amount;
};

// Writes a row's bytes, and notes what clamping took away.
inline void SplitRow(const int16_t* values, MatrixView<const int8_t> right, uint8_t* bytes,
                     std::vector<Excess>& excess) {
  const auto split = [&](size_t inner) {
    const int32_t kept = std::clamp<int32_t>(values[inner], -kByteOffset, kByteOffset - 1);
    bytes[inner] = static_cast<uint8_t>(kept + kByteOffset);
    if (kept != values[inner]) excess.push_back({right.Row(inner), values[inner] - kept});
  };
  const hn::Repartition<int16_t, Ints> shorts;
  const hn::Rebind<uint8_t, decltype(shorts)> narrow;
  size_t inner = 0;
  for (; inner + 2 * kWidth <= right.rows; inner += 2 * kWidth) {
    const auto shifted = hn::SaturatedAdd(hn::LoadU(shorts, values + inner), hn::Set(shorts, kByteOffset));
    hn::StoreU(hn::DemoteTo(narrow, shifted), narrow, bytes + inner);
    uint32_t clamped = LaneBits(shorts, hn::Ne(hn::ShiftRight<8>(shifted), hn::Zero(shorts)));
    for (; clamped != 0; clamped &= clamped - 1) split(inner + static_cast<size_t>(std::countr_zero(clamped)));
  }
  for (; inner < right.rows; ++inner) split(inner);
}

inline void AddExcess(std::span<const Excess> excess, size_t columns, int32_t* sums) {
  constexpr size_t kUnroll = 8;
  size_t column = 0;
  for (; column + kUnroll * kWidth <= columns; column += kUnroll * kWidth) {
    std::array<IntVector, kUnroll> totals;
    for (size_t i = 0; i < kUnroll; ++i) totals[i] = Get(sums + column + i * kWidth);
    for (const Excess& item : excess) {
      const IntVector amount = Splat(item.amount);
      for (size_t i = 0; i < kUnroll; ++i) totals[i] += amount * Get(item.weights + column + i * kWidth);
    }
    for (size_t i = 0; i < kUnroll; ++i) Put(totals[i], sums + column + i * kWidth);
  }
  for (const Excess& item : excess) {
    size_t rest = column;
    for (; rest + kWidth <= columns; rest += kWidth) {
      Put(Get(sums + rest) + Splat(item.amount) * Get(item.weights + rest), sums + rest);
    }
    for (; rest < columns; ++rest) sums[rest] += item.amount * item.weights[rest];
  }
}

// What takes kByteOffset back out of each column's product. oneDNN can do that itself, but then runs 15% slower.
inline std::vector<int32_t> OffsetCorrections(MatrixView<const int8_t> right) {
  constexpr size_t kRowsAtOnce = 8;
  const hn::Repartition<int16_t, Ints> shorts;
  const hn::Half<decltype(shorts)> half;
  const hn::Rebind<int8_t, decltype(shorts)> narrow;
  std::vector<int32_t> corrections(right.columns);
  int32_t* sums = corrections.data();
  for (size_t first = 0; first < right.rows; first += kRowsAtOnce) {
    const MatrixView<const int8_t> rows = right.Rows(first, std::min(kRowsAtOnce, right.rows - first));
    size_t column = 0;
    for (; column + 2 * kWidth <= rows.columns; column += 2 * kWidth) {
      auto total = hn::Zero(shorts);
      for (size_t row = 0; row < rows.rows; ++row)
        total += hn::PromoteTo(shorts, hn::LoadU(narrow, rows.Row(row) + column));
      Put(Get(sums + column) + hn::PromoteTo(Ints(), hn::LowerHalf(half, total)), sums + column);
      Put(Get(sums + column + kWidth) + hn::PromoteTo(Ints(), hn::UpperHalf(half, total)), sums + column + kWidth);
    }
    for (; column < rows.columns; ++column) {
      for (size_t row = 0; row < rows.rows; ++row) sums[column] += rows.Row(row)[column];
    }
  }
  for (int32_t& correction : corrections) correction *= -kByteOffset;
  return corrections;
}

inline void Multiply(MatrixView<const int16_t> left, MatrixView<const int8_t> right, MatrixView<int32_t> out) {
  thread_local MatrixBuffer<uint8_t> buffer;
  const MatrixView<uint8_t> bytes = buffer.Shape(left.rows, left.columns);
  std::vector<Excess> excess;
  std::vector<size_t> row_starts = {0};
  for (size_t row = 0; row < left.rows; ++row) {
    SplitRow(left.Row(row), right, bytes.Row(row), excess);
    row_starts.push_back(excess.size());
  }
  MultiplyBytes(bytes, right, OffsetCorrections(right).data(), out);
  for (size_t row = 0; row < left.rows; ++row) {
    const std::span<const Excess> own(excess.data() + row_starts[row], excess.data() + row_starts[row + 1]);
    if (!own.empty()) AddExcess(own, right.columns, out.Row(row));
  }
}
