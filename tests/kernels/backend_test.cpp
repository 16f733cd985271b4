// Each back end against the scalar one, at sizes that fill no vector.
#include "kernels/backends/scalar/scalar_backend.h"
#include "tests/kernels/each_backend.h"
#include "tests/support/checks.h"
#include "tests/support/owned_kv.h"
#include "tests/support/packing.h"
#include "tests/support/random.h"

namespace kvtrie::test {
namespace {

using predictive::kMaxQuarters;

template <typename T>
MatrixView<T> MatrixOf(std::vector<T>& values, size_t rows) {
  return {values.data(), rows, values.size() / rows, values.size() / rows};
}

// Only the sums that the extents ask for.
std::vector<int32_t> Product(const Backend& backend, MatrixView<const int16_t> left, const PackedWeights& right,
                             std::span<const Extent> extents = {}) {
  MatrixBuffer<int32_t> buffer;
  const MatrixView<int32_t> out = ShapeSums(buffer, left.rows, right.view());
  backend.Multiply(left, right.view(), extents, out);
  std::vector<int32_t> sums;
  for (size_t row = 0; row < left.rows; ++row)
    sums.insert(sums.end(), out.Row(row), out.Row(row) + (extents.empty() ? right.columns : extents[row].columns));
  return sums;
}

// A plan with every level, every length of match, and rows of different widths.
struct RandomPlan {
  static constexpr size_t kRows = 70;
  static constexpr size_t kColumns = 96;
  static constexpr size_t kTapRows = size_t{predictive::kMatchLengths} * predictive::kContexts;

  RandomPlan(Random& random, int8_t largest_tap, float scale)
      : taps(random.Many<int8_t>(kTapRows * kColumns, static_cast<int8_t>(-largest_tap - 1), largest_tap)),
        chain_sums(random.Many<int32_t>(kRows * kColumns, -9000, 9000)),
        chain_scale(kColumns, scale) {
    for (uint32_t row = 0; row < kRows; ++row) {
      tokens.push_back({.columns = random.Between(1U, 3U) * rans::kLanes,
                        .quarter = predictive::kQuarterTicks.at(row % predictive::kLevels),
                        .match = row > 0 ? random.Between(0U, row - 1) : 0,
                        .match_length = row > 0 ? random.Between(0U, 3U) : 0});
    }
  }

  CoefficientPlan plan() { return {tokens, MatrixOf(taps, kTapRows), MatrixOf(chain_sums, kRows), chain_scale.data()}; }

  std::vector<TokenPlan> tokens;
  std::vector<int8_t> taps;
  std::vector<int32_t> chain_sums;
  std::vector<float> chain_scale;
};

// Rows of random sums, to serve as a prediction and as residuals.
struct RandomRows {
  static constexpr uint32_t kRows = 30;
  static constexpr TokenRange kRange = {1000, 1000 + kRows};

  explicit RandomRows(size_t width)
      : sums(Random(5).Many<int32_t>(kRows * width, -4000, 4000)),
        row_of_token(Random(6).Many<uint32_t>(kRows, 0, kRows - 1)),
        scale(width, 0x1p-10F),
        mean(width, 0.25F),
        ones(width, 1) {}

  Prediction prediction() { return {MatrixOf(sums, kRows), row_of_token.data(), scale.data(), mean.data()}; }

  OwnedKv Scatter(const Backend& backend, const Geometry& geometry, Layout layout) {
    OwnedKv kv(geometry, kRange.end + 2, layout);
    KvRows rows(geometry, kv.view(), geometry.whole(), kRange);
    rows.PrepareRotations(geometry);
    backend.ScatterRows({MatrixOf(sums, kRows), ones.data(), scale.data()}, prediction(), rows);
    return kv;
  }

  std::vector<int32_t> sums;
  std::vector<uint32_t> row_of_token;
  std::vector<float> scale;
  std::vector<float> mean;
  std::vector<float> ones;
};

constexpr std::array kWideDTypes = {DType::kBFloat16, DType::kFloat16, DType::kFloat32};

using Arithmetic = EachBackend;

TEST_P(Arithmetic, MultipliesExactlyAtAnyShapeAndExtent) {
  Random random(1);
  for (const auto& [rows, inner, columns] :
       {std::array<uint32_t, 3>{1, 1, 1}, {1, 96, 200}, {37, 21, 1}, {19, 333, 167}, {64, 128, 256}, {3, 0, 32}}) {
    std::vector<int16_t> left = random.Many<int16_t>(size_t{rows} * (inner + 5), -128, 127);
    for (size_t index = 0; index < left.size(); index += 41)
      left[index] = random.Between<int16_t>(-kMaxQuarters, kMaxQuarters);
    const MatrixView<const int16_t> factors = MatrixOf(left, rows).FirstColumns(inner);
    const PackedWeights right(inner, columns, [&](size_t, size_t) { return random.Between(-64, 63); });
    EXPECT_EQ(Product(backend(), factors, right), Product(ScalarBackend(), factors, right)) << rows << 'x' << inner;
    std::vector<Extent> extents(rows);
    for (Extent& extent : extents) extent = {random.Between(0U, inner), random.Between(0U, columns)};
    EXPECT_EQ(Product(backend(), factors, right, extents), Product(ScalarBackend(), factors, right, extents));
  }
}

TEST_P(Arithmetic, MultipliesTheExtremesWithoutSaturating) {
  constexpr size_t kInner = predictive::kMaxColumns;
  for (const int weight : {-64, 63}) {
    const PackedWeights right(kInner, 1, [=](size_t, size_t) { return weight; });
    for (const int value : {127, -128, kMaxQuarters, -kMaxQuarters}) {
      std::vector<int16_t> left(kInner, static_cast<int16_t>(value));
      left[0] = 1;
      EXPECT_EQ(Product(backend(), MatrixOf(left, 1), right)[0],
                static_cast<int32_t>((value * int64_t{kInner - 1} + 1) * weight));
    }
  }
}

// Without VNNI, runs of small factors are summed in 16 bits.
TEST_P(Arithmetic, MultipliesSmallFactorsOnBothSidesOfWhatSixteenBitsHold) {
  constexpr uint32_t kRows = 7;
  constexpr uint32_t kInner = 352;
  const PackedWeights heaviest(kInner, 70, [](size_t, size_t) { return 63; });
  for (const int sum : {258, 259, -258, -259}) {
    std::vector<int16_t> left(size_t{kRows} * kInner);
    for (const size_t index : {4U, 8U, 12U}) left[left.size() - index] = static_cast<int16_t>(sum / 3);
    left[left.size() - 3] = static_cast<int16_t>(sum % 3);
    EXPECT_EQ(Product(backend(), MatrixOf(left, kRows), heaviest).back(), 63 * sum);
  }
  Random random(4);
  // Runs of every length, each as full as it can be.
  for (int16_t largest = 1; largest < 128; ++largest) {
    for (const auto& [least, most] : {std::array<int16_t, 2>{0, largest}, {static_cast<int16_t>(-largest), 0}}) {
      std::vector<int16_t> left = random.Many<int16_t>(size_t{kRows} * kInner, least, most);
      ASSERT_EQ(Product(backend(), MatrixOf(left, kRows), heaviest),
                Product(ScalarBackend(), MatrixOf(left, kRows), heaviest))
          << least << " to " << most;
    }
  }
  const PackedWeights right(kInner, 70, [&](size_t, size_t) { return random.Between(-64, 63); });
  std::vector<int16_t> left = random.Many<int16_t>(size_t{kRows} * kInner, -9, 9);
  left[300] = 1024;
  std::vector<Extent> extents(kRows);
  for (Extent& extent : extents) extent = {random.Between(100U, kInner), 70};
  EXPECT_EQ(Product(backend(), MatrixOf(left, kRows), right, extents),
            Product(ScalarBackend(), MatrixOf(left, kRows), right, extents));
}

TEST_P(Arithmetic, FindsTheFirstBestScore) {
  std::vector<int32_t> sums = Random(1).Many<int32_t>(101, -50, 50);
  const std::vector<int32_t> penalty = Random(2).Many<int32_t>(101, 0, 50);
  for (const size_t place : {size_t{100}, size_t{37}, size_t{0}}) {
    sums[place] = 60 + penalty[place];
    EXPECT_EQ(backend().FindBest(sums.data(), penalty), place);
  }
}

TEST_P(Arithmetic, DequantisesAndChainsAnySymbolsToTheReferenceIntegers) {
  constexpr size_t kRows = RandomPlan::kRows;
  Random random(2);
  for (const int16_t largest : {int16_t{5}, int16_t{INT16_MAX}}) {
    RandomPlan plan(random, largest == 5 ? 20 : INT8_MAX, largest == 5 ? 0.037F : 1e35F);
    std::vector<int16_t> symbols =
        random.Many<int16_t>(kRows * RandomPlan::kColumns, static_cast<int16_t>(-largest), largest);
    const auto rebuilt = [&](const Backend& by) {
      std::vector<int16_t> quarters(symbols.size(), 77);
      std::vector<int16_t> chained(kRows * 64, 77);
      by.Dequantise(plan.plan(), MatrixOf(symbols, kRows), MatrixOf(quarters, kRows));
      by.Chain(plan.tokens, MatrixOf(quarters, kRows), plan.chain_scale.data(), MatrixOf(chained, kRows));
      return std::pair(quarters, chained);
    };
    EXPECT_EQ(rebuilt(backend()), rebuilt(ScalarBackend()));
  }
}

TEST_P(Arithmetic, QuantisesToWithinHalfAStepOfWhatTheReferenceRebuildsAndSaysHowFar) {
  constexpr size_t kRows = RandomPlan::kRows;
  Random random(3);
  RandomPlan plan(random, 30, 0.037F);
  std::vector<int32_t> sums = random.Many<int32_t>(kRows * RandomPlan::kColumns, -9000, 9000);
  sums[5] = 64 * (kMaxQuarters + 1000);
  const std::vector<float> scale(RandomPlan::kColumns, 0.125F);
  std::vector<int16_t> symbols(sums.size());
  std::vector<int16_t> ours(sums.size());
  std::vector<int16_t> rebuilt(sums.size());
  std::vector<float> errors(kRows);
  backend().Quantise(plan.plan(), {MatrixOf(sums, kRows), scale.data(), scale.data()}, MatrixOf(symbols, kRows),
                     MatrixOf(ours, kRows), errors.data());
  ScalarBackend().Dequantise(plan.plan(), MatrixOf(symbols, kRows), MatrixOf(rebuilt, kRows));
  EXPECT_EQ(ours, rebuilt);
  for (size_t row = 0; row < kRows; ++row) {
    double squares = 0;
    for (size_t cell = row * RandomPlan::kColumns; cell < row * RandomPlan::kColumns + plan.tokens[row].columns;
         ++cell) {
      const double error = rebuilt[cell] - sums[cell] / 64.0;
      ASSERT_TRUE(cell == 5 || std::abs(error) <= 0.5 * predictive::kQuartersPerStep + 1e-3);
      squares += error * error;
    }
    EXPECT_NEAR(errors[row], squares, 1e-3 * squares);
  }
  EXPECT_GE(errors[0], 1e6);
}

TEST_P(Arithmetic, ShrinksToTheNearestWithHalvesUp) {
  std::vector<int16_t> quarters = {15, 16, -16, -17, kMaxQuarters};
  std::vector<int16_t> expected = {0, 1, 0, -1, kMaxQuarters / 32};
  quarters.resize(size_t{2} * predictive::kRefinedColumns, 100);
  expected.resize(quarters.size(), 3);
  std::vector<int16_t> shrunk(quarters.size());
  backend().Shrink(MatrixOf(quarters, 2), MatrixOf(shrunk, 2));
  EXPECT_EQ(shrunk, expected);
}

TEST_P(Arithmetic, WeighsEnergy) {
  std::vector<int16_t> symbols(64, 2);
  symbols[63] = -10;
  std::vector<float> weights(64, 0.5F);
  weights[63] = 3;
  EXPECT_EQ(backend().WeighEnergy(symbols.data(), weights), 126 + 300);
}

TEST_P(Arithmetic, ScattersAsTheReferenceDoesAndNowhereElse) {
  for (const DType dtype : kWideDTypes) {
    const Geometry geometry = AwkwardGeometry(dtype);
    RandomRows rows(geometry.Width(0, 4));
    const OwnedKv reference = rows.Scatter(ScalarBackend(), geometry, Layout::kHeadsFirst);
    // One unit in the last place, for values below 16.
    const float unit = std::array{0x1p-4F, 0x1p-7F, 0x1p-19F}.at(static_cast<size_t>(dtype));
    for (const Layout layout : kAllLayouts) {
      const OwnedKv ours = rows.Scatter(backend(), geometry, layout);
      EXPECT_LE(LargestError(ours, reference, RandomRows::kRange), unit);
      EXPECT_TRUE(ours.Untouched({990, RandomRows::kRange.begin}));
      EXPECT_TRUE(ours.Untouched({RandomRows::kRange.end, RandomRows::kRange.end + 2}));
    }
  }
}

TEST_P(Arithmetic, CastsWithTheReferenceRounding) {
  for (const DType dtype : kAllDTypes) {
    // With no RoPE and these scales the floats are exact, so only the cast can differ.
    const Geometry geometry = {dtype, {{2, 35, 64, {}}}};
    RandomRows rows(geometry.Width(0, 1));
    rows.mean[0] = 1e6;
    EXPECT_EQ(rows.Scatter(backend(), geometry, Layout::kPaged).Bits(RandomRows::kRange),
              rows.Scatter(ScalarBackend(), geometry, Layout::kPaged).Bits(RandomRows::kRange));
  }
}

TEST_P(Arithmetic, DividesByScalesAndSaturatesAsTheReferenceDoes) {
  for (const auto& [dtype, format] : {std::pair(DType::kFloat8E4M3, kE4M3), {DType::kFloat8E5M2, kE5M2}}) {
    const Geometry geometry = ScaledFloat8({dtype, {{2, 35, 64, {}}, {1, 16, 3, {}}}}, dtype);
    RandomRows rows(geometry.Width(0, 2));
    rows.mean[0] = 3e38F;
    rows.mean[34] = -1e5F;
    const OwnedKv reference = rows.Scatter(ScalarBackend(), geometry, Layout::kHeadsFirst);
    for (const Layout layout : kAllLayouts)
      EXPECT_EQ(rows.Scatter(backend(), geometry, layout).Bits(RandomRows::kRange), reference.Bits(RandomRows::kRange));
    const std::vector<float> row = reference.Row(RandomRows::kRange.begin);
    EXPECT_EQ(row[0], format.largest * geometry.layers[0].key_scale);
    EXPECT_EQ(row[34], -row[0]);
  }
}

TEST_P(Arithmetic, StoresEveryFloat8ValueAndTieAsTheReferenceDoes) {
  for (const auto& [dtype, format] : {std::pair(DType::kFloat8E4M3, kE4M3), {DType::kFloat8E5M2, kE5M2}}) {
    const Geometry geometry = {dtype, {{1, 1024, 0, {}}}};
    RandomRows rows(1024);
    std::ranges::fill(rows.sums, 0);
    auto next = rows.mean.begin();
    for (int bits = 0; bits < format.largest_bits; ++bits) {
      const float value = Float8ToFloat(format, static_cast<uint8_t>(bits));
      const float tie = (value + Float8ToFloat(format, static_cast<uint8_t>(bits + 1))) / 2;
      next = std::ranges::copy(
                 std::array{value, -value, tie, -tie, std::nextafter(tie, 0.0F), std::nextafter(tie, INFINITY)}, next)
                 .out;
    }
    *next = -1e30F;
    EXPECT_EQ(rows.Scatter(backend(), geometry, Layout::kPaged).Bits(RandomRows::kRange),
              rows.Scatter(ScalarBackend(), geometry, Layout::kPaged).Bits(RandomRows::kRange));
  }
}

TEST_P(Arithmetic, LoadsEveryFloat8Pattern) {
  constexpr size_t kDim = 16;
  RandomRows rows(kDim);
  std::ranges::fill(rows.sums, 0);
  std::ranges::fill(rows.mean, 0.0F);
  for (const DType dtype : {DType::kFloat8E4M3, DType::kFloat8E5M2}) {
    const Geometry geometry = {dtype, {{1, kDim, 0, {}}}};
    OwnedKv kv(geometry, 1);
    for (int pattern = 0; pattern <= UINT8_MAX; ++pattern) {
      kv.SetBits(0, Bytes(kDim, static_cast<uint8_t>(pattern)));
      const float expected = kv.Row(0)[0];
      std::vector<int16_t> residuals(kDim);
      float scale = 0;
      ASSERT_EQ(backend().GatherResiduals({geometry, kv.view(), geometry.whole(), {0, 1}}, rows.prediction(),
                                          rows.ones.data(), MatrixOf(residuals, 1), &scale),
                std::isfinite(expected));
      if (std::isfinite(expected)) {
        ASSERT_FLOAT_EQ(scale * residuals[0], expected);
      }
    }
  }
}

TEST_P(Arithmetic, GathersBackTheResidualsThatWereScattered) {
  for (const DType dtype : kWideDTypes) {
    for (const Layout layout : kAllLayouts) {
      const Geometry geometry = AwkwardGeometry(dtype);
      const size_t width = geometry.Width(0, 4);
      RandomRows rows(width);
      const OwnedKv kv = rows.Scatter(ScalarBackend(), geometry, layout);
      KvRows source(geometry, kv.view(), geometry.whole(), RandomRows::kRange);
      source.PrepareRotations(geometry);
      std::vector<int16_t> residuals(rows.sums.size());
      std::vector<float> scale(RandomRows::kRows);
      ASSERT_TRUE(backend().GatherResiduals(source, rows.prediction(), rows.ones.data(),
                                            MatrixOf(residuals, RandomRows::kRows), scale.data()));
      for (size_t cell = 0; cell < residuals.size(); ++cell) {
        const float unit = scale[cell / width];
        ASSERT_NEAR(unit * residuals[cell], rows.sums[cell] / 1024.0,
                    unit / 2 + (dtype == DType::kBFloat16 ? 0.045 : 0.006));
      }
      EXPECT_NEAR(scale[0] * kResidualRms, 4000 / 1024.0 / std::sqrt(3), 0.3);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Arithmetic, testing::ValuesIn(AvailableBackends()), BackendName);

TEST(Backends, AnUnknownNameListsTheKnownOnes) {
  EXPECT_TRUE(Fails(ChooseBackend("sparc"), Code::kInvalidArgument, "scalar"));
}

}  // namespace
}  // namespace kvtrie::test
