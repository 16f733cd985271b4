#include "kernels/codecs/residual/residual.h"

#include "kernels/codecs/registry.h"
#include "tests/kernels/each_backend.h"
#include "tests/support/checks.h"
#include "tests/support/edited.h"
#include "tests/support/random.h"

namespace kvtrie::test {
namespace {

// The first span of a prompt of 200 tokens. It has 12 tokens in place of its base's 3 to 8, and lacks 100 to 120.
struct ResidualCase {
  explicit ResidualCase(const Backend& backend, float first_token_shift = 0) {
    model.Forget();
    profile = Must(model.MakeProfile());
    const OwnedKv base_kv = model.Prefill(base_tokens);
    Must(PredictiveCodec(backend, profile, Quality::kHigh)
             .Encode({&model.geometry(), &base_kv.view(), part, {0, 220}, base_tokens}, base));
    kv = std::make_unique<OwnedKv>(model.Prefill(tokens));
    std::vector<float> first = kv->Row(0);
    first[0] += first_token_shift;
    kv->SetRow(0, first);
    Must(Against(backend, base).EncodeBoth(Slice(*kv, 200), references, alone, payload));
  }

  [[nodiscard]] ResidualCodec Against(const Backend& backend, ByteSpan frame) const {
    return {backend, profile, Quality::kHigh, {.frames = {{{0, 220}, frame}}}};
  }

  // The reader knows the prompt only up to `stop`.
  [[nodiscard]] KvSlice Slice(const OwnedKv& of, uint32_t stop) const {
    return {&model.geometry(), &of.view(), part, {0, 200}, std::span(tokens).first(stop)};
  }

  // With the other span as it should be.
  [[nodiscard]] OwnedKv Decode(const Codec& codec, ByteSpan bytes) const {
    OwnedKv target = model.Prefill(tokens);
    Must(codec.Decode(bytes, Slice(target, 200), 200));
    return target;
  }

  [[nodiscard]] std::vector<Token> BaseIds(ptrdiff_t begin, ptrdiff_t end) const {
    return {base_tokens.begin() + begin, base_tokens.begin() + end};
  }

  ToyModel model;
  std::shared_ptr<const Profile> profile;
  Part part = model.geometry().Layers(0, 2);
  std::vector<Token> base_tokens = ToyModel::Text(1, 220);
  std::vector<Token> tokens = Edited(Edited(base_tokens, 100, 20, 0), 3, 5, 12);
  std::vector<residual::Reference> references = {
      {{1, 2, 3}, {{{}, {0, 3}}, {BaseIds(3, 8), {15, 107}}, {BaseIds(100, 120), {107, 200}}}}};
  std::unique_ptr<OwnedKv> kv;
  Bytes base;
  Bytes alone;
  Bytes payload;
};

using Residual = EachBackend;
INSTANTIATE_TEST_SUITE_P(On, Residual, testing::ValuesIn(AvailableBackends()), BackendName);

TEST_P(Residual, IsSmallerThanTheFrameAloneAtAboutItsErrorOnEveryBackEnd) {
  const ResidualCase coded(backend());
  const PredictiveCodec predictive(backend(), coded.profile, Quality::kHigh);
  Bytes usual;
  Must(predictive.Encode(coded.Slice(*coded.kv, 200), usual));
  EXPECT_EQ(coded.alone, usual);
  EXPECT_LT(coded.payload.size(), usual.size() / 2);
  EXPECT_EQ(Must(ResidualCodec::ReferencesOf(coded.payload, {0, 200})).at(0).name, coded.references[0].name);

  const OwnedKv decoded = coded.Decode(coded.Against(backend(), coded.base), coded.payload);
  EXPECT_LT(RelativeSquaredError(decoded, *coded.kv, {0, 200}),
            1.2 * RelativeSquaredError(coded.Decode(predictive, usual), *coded.kv, {0, 200}));
  const OwnedKv elsewhere = coded.Decode(coded.Against(*AvailableBackends().front(), coded.base), coded.payload);
  EXPECT_LT(LargestError(elsewhere, decoded, {0, 200}), 0.02F);
}

TEST(ResidualPayload, AReaderThatStopsEarlyNeedsNoLaterTokenAndGetsTheSameRows) {
  const Backend& backend = *AvailableBackends().front();
  const ResidualCase coded(backend);
  const ResidualCodec codec = coded.Against(backend, coded.base);
  OwnedKv whole(coded.model.geometry(), 200);
  Must(codec.Decode(coded.payload, coded.Slice(whole, 200), 200));
  for (const uint32_t stop : {1U, 10U, 16U, 107U, 112U}) {
    const OwnedKv cut(coded.model.geometry(), 200);
    Must(codec.Decode(coded.payload, coded.Slice(cut, stop), stop));
    EXPECT_TRUE(cut.Bits({0, stop}) == whole.Bits({0, stop})) << stop;
    EXPECT_TRUE(cut.Untouched({stop, 200}));
  }
}

TEST(ResidualPayload, TheFirstTokenIsExactAndCostsOnlyWhereItDiffersFromTheBases) {
  const Backend& backend = *AvailableBackends().front();
  const ResidualCase shifted(backend, 0.5F);
  const OwnedKv decoded = shifted.Decode(shifted.Against(backend, shifted.base), shifted.payload);
  EXPECT_TRUE(decoded.Bits({0, 1}) == shifted.kv->Bits({0, 1}));
  EXPECT_THAT(shifted.payload.size() - ResidualCase(backend).payload.size(), testing::AnyOf(2, 4));
}

TEST(ResidualPayload, FailsWithoutItsBaseAndStaysInBoundsWhateverItsBytes) {
  const Backend& backend = *AvailableBackends().front();
  const ResidualCase coded(backend);
  const OwnedKv target(coded.model.geometry(), 200);
  const KvSlice slice = coded.Slice(target, 200);
  const auto unbound = Must(MakeCodec(CodecId::kResidual, Quality::kHigh, coded.profile, backend));
  EXPECT_TRUE(Fails(unbound->Decode(coded.payload, slice, 200), Code::kNotFound, "bases"));
  EXPECT_TRUE(
      Fails(MakeCodec(CodecId::kResidual, Quality::kExact, coded.profile, backend), Code::kInvalidArgument, "lossy"));
  EXPECT_EQ(coded.Against(backend, coded.payload).Decode(coded.payload, slice, 200).code(), Code::kDamaged);

  const ResidualCodec codec = coded.Against(backend, coded.base);
  for (size_t size = 0; size < coded.payload.size(); size += 1 + size / 8)
    EXPECT_EQ(codec.Decode(ByteSpan(coded.payload).first(size), slice, 200).code(), Code::kDamaged) << size;
  EXPECT_TRUE(target.Untouched({0, 200}));
  // A frame's checksum catches these. Some are still a payload, of other KV.
  Random random(1);
  int refused = 0;
  for (size_t place = 0; place < 200; ++place) {
    Bytes changed = coded.payload;
    changed[place] ^= static_cast<uint8_t>(1 << random.Between(0, 7));
    refused += static_cast<int>(!codec.Decode(changed, slice, 200).ok());
  }
  EXPECT_GT(refused, 100);
}

}  // namespace
}  // namespace kvtrie::test
