// Scaled fp8 KV, against a real node.
#include "tests/support/edited.h"
#include "tests/support/rig.h"

namespace kvtrie::test {
namespace {

class Scales : public Rig {
 protected:
  Scales() { UseModel(ToyModel(ScaledFloat8(AwkwardGeometry(DType::kBFloat16)))); }

  static double Fallbacks(Client& client) { return CounterValue(client, "kvtrie_client_fallback_frames_total"); }

  const std::vector<Token> tokens = ToyModel::Text(1, 300);
};

TEST_F(Scales, EachQualityHitsAndAReaderWithOtherScalesMisses) {
  for (const Quality quality : kLossyQualities) {
    const auto writer = Connect(quality);
    EXPECT_LT(Put(*writer, tokens).bytes, model.geometry().BytesOf(model.geometry().whole(), 300) * 6 / 10);
    EXPECT_EQ(Fallbacks(*writer), 0);
    ExpectHit(*ConnectReader(quality), tokens, 300);

    ClientOptions options = Options(quality);
    options.model.geometry.layers[2].value_scale *= 1.001F;
    EXPECT_EQ(Stored(*Must(Client::Connect(options)), tokens), 0);
    options.model.geometry = AwkwardGeometry(DType::kFloat8E4M3);
    EXPECT_EQ(Stored(*Must(Client::Connect(options)), tokens), 0);
  }
}

TEST_F(Scales, E5M2AtHighGoesExactlyUnderKeysThatNoPredictiveFrameHas) {
  UseModel(ToyModel(AwkwardGeometry(DType::kFloat8E5M2)));
  const auto client = Connect(Quality::kHigh);
  const OwnedKv kv = model.Prefill(tokens);
  Put(*client, tokens, kv);
  const Loaded hit = Get(*ConnectReader(Quality::kHigh), tokens);
  ASSERT_EQ(hit.tokens, 300);
  EXPECT_TRUE(hit.kv.SameMemory(kv));
  EXPECT_THAT(Must(ConnectReader(Quality::kMedium)->Explain({tokens}, Soon())).fields,
              testing::Contains("uncalibrated"));
}

TEST_F(Scales, AnEngineThatStatesNoRopeKeepsThem) {
  ClientOptions options = Options(Quality::kHigh);
  const uint64_t usual = Put(*Must(Client::Connect(options)), tokens).bytes;
  for (LayerGeometry& layer : options.model.geometry.layers) layer.rope = {};
  const auto client = Must(Client::Connect(options));
  EXPECT_EQ(Put(*client, tokens).bytes, usual);
  ExpectHit(*client, tokens, 300);
}

TEST_F(Scales, FramesThatFallBackKeepTheirBitsBesidePredictedOnes) {
  OwnedKv kv = model.Prefill(tokens);
  Bytes row = kv.Bits({270, 271});
  row.front() = row.back() = 0x7F;  // NaN, in both spans.
  kv.SetBits(270, row);
  const auto client = Connect(Quality::kHigh);
  Put(*client, tokens, kv);
  EXPECT_EQ(Fallbacks(*client), 2);
  const Loaded hit = Get(*client, tokens);
  ASSERT_EQ(hit.tokens, 300);
  EXPECT_TRUE(hit.kv.Bits({256, 300}) == kv.Bits({256, 300}));
  EXPECT_LT(LargestError(hit.kv, kv, {0, 256}), ToyModel::Tolerance(Quality::kHigh, DType::kFloat8E4M3));
}

TEST_F(Scales, ExactGoesWithoutTheProfileThatItIsGiven) {
  const uint64_t plain = Put(*Connect(), tokens).bytes;
  ClientOptions options = Options();
  options.profile = Options(Quality::kHigh).profile;
  options.model.settings = "other keys";
  const auto client = Must(Client::Connect(options));
  EXPECT_EQ(Put(*client, tokens).bytes, plain);
  EXPECT_EQ(Fallbacks(*client), 0);
  ExpectHit(*client, tokens, 300);
}

TEST_F(Scales, TurboCodesTheElementsWhateverTheyStandFor) {
  ClientOptions options = Options(Quality::kHigh);
  options.codec = CodecId::kTurbo;
  const auto client = Must(Client::Connect(options));
  Put(*client, tokens);
  EXPECT_LT(RelativeSquaredError(Get(*client, tokens).kv, model.Prefill(tokens), {0, 300}), 0.012);
}

TEST_F(Scales, ANearDuplicateIsAResidual) {
  model.Forget();
  ClientOptions options = Options(Quality::kHigh);
  options.near_duplicates = true;
  const auto writer = Must(Client::Connect(options));
  const uint64_t base_bytes = Put(*writer, tokens).bytes;
  const std::vector<Token> edited = Edited(tokens, 2, 6, 11);
  EXPECT_LT(Put(*writer, edited).bytes, base_bytes * 3 / 4);
  EXPECT_EQ(CounterValue(*writer, "kvtrie_client_residual_frames_total"), 4);
  const Loaded hit = Get(*ConnectReader(Quality::kHigh), edited);
  ASSERT_EQ(hit.tokens, edited.size());
  EXPECT_LT(LargestError(hit.kv, model.Prefill(edited), {0, hit.tokens}),
            2 * ToyModel::Tolerance(Quality::kHigh, DType::kFloat8E4M3));
}

TEST_F(Scales, MustBeFinitePositiveAndOfFloat8) {
  for (float LayerGeometry::* const scale : {&LayerGeometry::key_scale, &LayerGeometry::value_scale}) {
    ClientOptions options = Options();
    for (const float odd : {0.0F, -1.0F, 1e-40F, INFINITY, NAN}) {
      options.model.geometry.layers[1].*scale = odd;
      EXPECT_TRUE(Fails(Client::Connect(options), Code::kInvalidArgument, "finite and positive")) << odd;
    }
    options.model.geometry = AwkwardGeometry(DType::kBFloat16);
    options.model.geometry.layers[1].*scale = 2;
    EXPECT_TRUE(Fails(Client::Connect(options), Code::kInvalidArgument, "only for fp8"));
  }
}

}  // namespace
}  // namespace kvtrie::test
