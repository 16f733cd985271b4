#include "kernels/codecs/turbo/turbo.h"

#include <numeric>

#include "kernels/backends/scalar/scalar_backend.h"
#include "kernels/codecs/registry.h"
#include "kernels/format/turbo.h"
#include "tests/kernels/each_backend.h"
#include "tests/support/checks.h"
#include "tests/support/owned_kv.h"
#include "tests/support/random.h"

namespace kvtrie::test {
namespace {

// The squared errors of the Lloyd-Max quantisers of a unit Gaussian, by width.
constexpr std::array<std::pair<uint8_t, double>, 3> kGaussianErrors = {{{2, 0.1175}, {3, 0.0345}, {4, 0.0095}}};

class Turbo : public EachBackend {
 protected:
  static Bytes PayloadOf(const OwnedKv& source, TurboWidths widths, const Backend& writer = backend()) {
    Bytes payload;
    Must(TurboCodec(writer, widths).Encode(source.Slice({0, source.view().tokens}), payload));
    return payload;
  }

  static OwnedKv Restored(const OwnedKv& source, TurboWidths widths, const Backend& both = backend()) {
    const uint32_t tokens = source.view().tokens;
    OwnedKv target(source.geometry(), tokens);
    Must(TurboCodec(both, widths).Decode(PayloadOf(source, widths, both), target.Slice({0, tokens}), tokens));
    return target;
  }

  // Short vectors do up to a fifth better than a Gaussian, since their length is known.
  static void ExpectGaussianErrors(const OwnedKv& source) {
    for (const auto& [bits, expected] : kGaussianErrors) {
      const double error =
          RelativeSquaredError(Restored(source, {bits, bits}), source, {turbo::kExactTokens, source.view().tokens});
      EXPECT_THAT(error / expected, testing::AllOf(testing::Gt(0.78), testing::Lt(1.1)))
          << int{bits} << " bits at " << source.geometry().layers[0].key_dim << " dimensions";
    }
  }

  static OwnedKv OneHead(uint32_t dim) { return GaussianKv({DType::kFloat32, {{1, dim, 0, {}}}}, 4 + 8000 / dim); }

  static constexpr std::array<uint32_t, 8> kDims = {24, 45, 64, 80, 96, 127, 192, 576};
};

TEST_P(Turbo, GaussianVectorsHaveTheLloydMaxError) {
  for (const uint32_t dim : kDims) ExpectGaussianErrors(OneHead(dim));
}

TEST_P(Turbo, SoDoVectorsWithOneSpike) {
  Random random(10);
  for (const uint32_t dim : kDims) {
    OwnedKv kv = OneHead(dim);
    for (uint32_t token = 0; token < kv.view().tokens; ++token) {
      std::vector<float> row(dim);
      row[random.Between(0U, dim - 1)] = 50;
      kv.SetRow(token, row);
    }
    ExpectGaussianErrors(kv);
  }
}

TEST_P(Turbo, TheRotationIsOrthogonalAtAnyLength) {
  for (const uint32_t dim : {1U, 2U, 3U, 24U, 33U, 45U, 80U}) {
    std::vector<float> identity(size_t{dim} * dim);
    for (size_t index = 0; index < dim; ++index) identity[index * dim + index] = 1;
    std::vector<float> values = identity;
    std::vector<float> next(values.size());
    const auto apply = [&](const TurboOps& ops, auto stage, const float* gains) {
      (ops.*stage)(gains, {values.data(), dim, dim, dim}, {next.data(), dim, dim, dim});
      values.swap(next);
    };
    const turbo::Rotation rotation(dim);
    for (size_t stage = 0; stage < rotation.stages(); ++stage)
      apply(backend().turbo(), &TurboOps::Mix, rotation.Gains(stage));
    for (size_t cell = 0; cell < identity.size(); ++cell) {
      const float* row = &values[cell / dim * dim];
      ASSERT_NEAR(std::inner_product(row, row + dim, &values[cell % dim * dim], 0.0), identity[cell], 1e-5);
    }
    for (size_t stage = rotation.stages(); stage-- > 0;)
      apply(ScalarBackend().turbo(), &TurboOps::Unmix, rotation.Gains(stage));
    EXPECT_THAT(values, testing::Pointwise(testing::FloatNear(1e-5F), identity));
  }
}

TEST_P(Turbo, AgreesWithTheScalarBackEnd) {
  const OwnedKv source = GaussianKv(AwkwardGeometry(DType::kFloat32), 23);
  for (const TurboWidths widths : {TurboWidths{4, 2}, {3, 3}}) {
    // Rounding may move a rare coordinate to the next level.
    EXPECT_LT(RelativeSquaredError(Restored(source, widths), Restored(source, widths, ScalarBackend()), {0, 23}), 1e-4);
  }
}

TEST_P(Turbo, KeysAndValuesTakeTheirOwnWidthsAndTheFirstTokensAreExact) {
  const OwnedKv source = GaussianKv({DType::kFloat32, {{1, 64, 32, {}}}}, 20);
  const Bytes payload = PayloadOf(source, {4, 2});
  EXPECT_EQ(payload.size(), 4 + 4 * 96 * 4 + 16 * (2 + 64 * 4 / 8) + 16 * (2 + 32 * 2 / 8));
  EXPECT_EQ(Restored(source, {4, 2}).Bits({0, 4}), source.Bits({0, 4}));

  const OwnedKv target(source.geometry(), 20);
  EXPECT_TRUE(Fails(TurboCodec(backend(), {4, 4}).Decode(payload, target.Slice({0, 20}), 20), Code::kDamaged,
                    "4 bits for keys and 2 for values"));
  EXPECT_TRUE(target.Untouched({0, 20}));
}

TEST_P(Turbo, KeepsTheLengthOfVectorsFromZeroToHuge) {
  OwnedKv source = GaussianKv({DType::kFloat32, {{1, 40, 0, {}}}}, 5);
  for (const float value : {0.0F, 1e-14F, 1.0F, 2e18F}) {
    source.SetRow(4, std::vector<float>(40, value));
    const std::vector<float> row = Restored(source, {2, 2}).Row(4);
    EXPECT_NEAR(std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0) / 40), value, value / 250);
  }
}

TEST_P(Turbo, AppendsNothingForKvThatIsNotFinite) {
  for (const uint32_t token : {0U, 22U}) {
    for (const float value : {NAN, INFINITY}) {
      OwnedKv source = GaussianKv({DType::kFloat32, {{1, 32, 32, {}}}}, 23);
      std::vector<float> row = source.Row(token);
      row.back() = value;
      source.SetRow(token, row);
      Bytes out = {7};
      EXPECT_TRUE(Fails(TurboCodec(backend(), {3, 3}).Encode(source.Slice({0, 23}), out), Code::kInvalidArgument,
                        "not finite"));
      EXPECT_EQ(out, Bytes{7});
    }
  }
}

// The expected values come from a decoder written from docs/formats.md.
TEST_P(Turbo, DecodesAsDocumented) {
  const OwnedKv target({DType::kFloat32, {{1, 5, 0, {}}}}, 5);
  Must(TurboCodec(backend(), {3, 3}).Decode(Bytes{1, 2, 3, 3, 0x00, 0x40, 0x0D, 0x16, 0x09}, target.Slice({4, 5}), 5));
  EXPECT_THAT(target.Row(4),
              testing::Pointwise(testing::FloatNear(1e-4F), {-1.41930F, -2.37025F, -2.86673F, -1.07338F, 4.53219F}));
}

INSTANTIATE_TEST_SUITE_P(, Turbo, testing::ValuesIn(AvailableBackends()), BackendName);

TEST(TurboChoice, WidthsFollowTheQualityUnlessGivenAndAreChecked) {
  const OwnedKv kv = GaussianKv({DType::kFloat32, {{1, 8, 8, {}}}}, 1);
  const auto widths_of = [&](Quality quality, std::optional<TurboWidths> widths) {
    Bytes payload;
    Must(
        Must(MakeCodec(CodecId::kTurbo, quality, nullptr, ScalarBackend(), widths))->Encode(kv.Slice({0, 1}), payload));
    return Bytes{payload[2], payload[3]};
  };
  EXPECT_EQ(widths_of(Quality::kHigh, {}), (Bytes{4, 4}));
  EXPECT_EQ(widths_of(Quality::kMedium, {}), (Bytes{3, 3}));
  EXPECT_EQ(widths_of(Quality::kLow, {}), (Bytes{2, 2}));
  EXPECT_EQ(widths_of(Quality::kLow, TurboWidths{4, 3}), (Bytes{4, 3}));
  for (const TurboWidths widths : {TurboWidths{5, 4}, {4, 1}}) {
    EXPECT_TRUE(Fails(MakeCodec(CodecId::kTurbo, Quality::kHigh, nullptr, ScalarBackend(), widths),
                      Code::kInvalidArgument, "2, 3 or 4 bits"));
  }
  EXPECT_TRUE(Fails(ChooseCodec(Quality::kExact, CodecId::kTurbo), Code::kInvalidArgument, "turbo is lossy"));
  EXPECT_TRUE(Fails(ParseCodec("zip"), Code::kInvalidArgument, "raw, exact, turbo, predictive"));
}

}  // namespace
}  // namespace kvtrie::test
