#include "kernels/codecs/predictive/predictive.h"

#include "kernels/codecs/predictive/encoder.h"
#include "kernels/codecs/registry.h"
#include "tests/kernels/each_backend.h"
#include "tests/support/checks.h"
#include "tests/support/random.h"
#include "tests/support/toy_model.h"

namespace kvtrie::test {
namespace {

// One prompt of the toy model, and its payloads: one for each span.
struct Coded {
  Coded(const Backend& backend, TokenRange segment, Quality level = Quality::kHigh, ToyModel toy = ToyModel())
      : model(std::move(toy)),
        profile(Must(model.MakeProfile())),
        tokens(ToyModel::Text(7, segment.end)),
        kv(model.Prefill(tokens)),
        range(segment),
        quality(level) {
    Must(Encode(backend));
  }

  Status Encode(const Backend& backend) {
    payloads.clear();
    for (const Part& part : profile->Parts())
      KVTRIE_RETURN_IF_ERROR(
          PredictiveCodec(backend, profile, quality).Encode(Slice(kv, part), payloads.emplace_back()));
    return {};
  }

  [[nodiscard]] KvSlice Slice(const OwnedKv& of, const Part& part) const {
    return {&model.geometry(), &of.view(), part, range, tokens, unknown_ids};
  }
  [[nodiscard]] KvSlice FirstSpan(const OwnedKv& of) const { return Slice(of, model.geometry().Layers(0, 2)); }

  // Of the first span. Its symbols last until the thread codes again.
  [[nodiscard]] predictive::Payload Fields(const Backend& backend) const {
    const KvSlice slice = FirstSpan(kv);
    return Must(ReadPayload(Must(PredictiveCodec(backend, profile, quality).CodingOf(slice.part)), slice, payloads[0]));
  }

  // The reader knows the prompt only up to `stop`.
  [[nodiscard]] OwnedKv Decode(const Backend& backend, uint32_t stop, Layout layout = Layout::kHeadsFirst) const {
    const PredictiveCodec codec(backend, profile, quality);
    OwnedKv target(model.geometry(), range.end, layout);
    for (size_t span = 0; span < payloads.size(); ++span) {
      KvSlice slice = Slice(target, profile->Parts()[span]);
      slice.prompt = slice.prompt.first(stop);
      Must(codec.Decode(payloads[span], slice, stop));
    }
    return target;
  }

  ToyModel model;
  std::shared_ptr<const Profile> profile;
  std::vector<Token> tokens;
  OwnedKv kv;
  TokenRange range;
  Quality quality;
  std::vector<TokenRange> unknown_ids;
  std::vector<Bytes> payloads;
};

std::vector<int16_t> SentSymbols(const predictive::Coding& coding, std::span<const predictive::GroupSymbols> groups) {
  std::vector<int16_t> symbols;
  for (size_t group = 0; group < groups.size(); ++group) {
    for (size_t row = 0; row < groups[group].headers.size(); ++row) {
      const int16_t* own = groups[group].symbols.Row(row);
      symbols.push_back(groups[group].headers[row].symbol());
      symbols.insert(symbols.end(), own, own + coding.Columns(group, groups[group].headers[row]));
    }
  }
  return symbols;
}

using Predictive = EachBackend;

TEST_P(Predictive, EachQualityKeepsItsStepAndCoarserOnesAreSmaller) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    // About three bits a value: more would mean that RoPE or one of the predictions went unused.
    size_t finer = AwkwardGeometry(dtype).Width(0, 2) * kBlockTokens * 35 / 80;
    for (const Quality quality : kLossyQualities) {
      const Coded coded(backend(), {256, 512}, quality, ToyModel(dtype));
      const OwnedKv decoded = coded.Decode(backend(), 512, Layout::kPagedKeysTransposed);
      EXPECT_LT(LargestError(decoded, coded.kv, coded.range), ToyModel::Tolerance(quality));
      EXPECT_TRUE(decoded.Untouched({0, 256}));
      EXPECT_LT(coded.payloads[0].size(), finer);
      finer = coded.payloads[0].size();
    }
  }
}

ToyModel WithFirstTokenModel(DType dtype = DType::kBFloat16) {
  ToyModel toy(dtype);
  toy.ModelFirstToken();
  return toy;
}

TEST_P(Predictive, AModelledFirstTokenIsSmallerAndWithinHalfItsStep) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    const Coded plain(backend(), {0, 40}, Quality::kLow, ToyModel(dtype));
    const Coded coded(backend(), {0, 40}, Quality::kLow, WithFirstTokenModel(dtype));
    EXPECT_LT(coded.payloads[0].size() + coded.model.geometry().Width(0, 2) / 2, plain.payloads[0].size());
    const OwnedKv decoded = coded.Decode(backend(), 40);
    EXPECT_LT(LargestError(decoded, coded.kv, {0, 1}), ToyModel::kFirstTokenStep * 0.65F);
    EXPECT_EQ(decoded.Bits({1, 40}), plain.Decode(backend(), 40).Bits({1, 40}));
  }
}

TEST_P(Predictive, AFirstTokenFarFromItsModelIsSentAsItIs) {
  for (const float odd : {1e6F, std::numeric_limits<float>::infinity()}) {
    Coded coded(backend(), {0, 20}, Quality::kHigh, WithFirstTokenModel());
    coded.kv.SetRow(0, std::vector(coded.kv.Row(0).size(), odd));
    Must(coded.Encode(backend()));
    EXPECT_EQ(coded.Decode(backend(), 20).Bits({0, 1}), coded.kv.Bits({0, 1}));
  }
}

TEST_P(Predictive, ACodedFirstTokenIsDamagedIfCutShortOrWithoutItsModel) {
  const Coded coded(backend(), {0, 20}, Quality::kHigh, WithFirstTokenModel());
  const OwnedKv target(coded.model.geometry(), 20);
  const auto decode = [&](const std::shared_ptr<const Profile>& profile, size_t bytes) {
    return PredictiveCodec(backend(), profile, Quality::kHigh)
        .Decode(ByteSpan(coded.payloads[0]).first(bytes), coded.FirstSpan(target), 20);
  };
  EXPECT_TRUE(Fails(decode(coded.profile, 30), Code::kDamaged, "first token"));
  EXPECT_TRUE(Fails(decode(Must(ToyModel().MakeProfile()), coded.payloads[0].size()), Code::kDamaged, "first token"));
  EXPECT_TRUE(target.Untouched({0, 20}));
}

// The twin is float32 KV with the values that the fp8 elements stand for, under the same profile.
TEST_P(Predictive, ScaledFloat8IsCodedAsWhatItStandsFor) {
  for (const DType dtype : {DType::kFloat8E4M3, DType::kFloat8E5M2}) {
    const Quality quality = dtype == DType::kFloat8E4M3 ? Quality::kMedium : Quality::kLow;  // With the twin's step.
    Coded scaled(backend(), {1, 200}, quality, ToyModel(ScaledFloat8(AwkwardGeometry(dtype), dtype)));
    Coded twin(backend(), scaled.range, scaled.quality, ToyModel(DType::kFloat32));
    for (uint32_t token = 0; token < 200; ++token) twin.kv.SetRow(token, scaled.kv.Row(token));
    scaled.profile = twin.profile;
    scaled.unknown_ids = twin.unknown_ids = {{30, 50}};
    Must(scaled.Encode(backend()));
    Must(twin.Encode(backend()));
    EXPECT_EQ(scaled.payloads, twin.payloads);

    const OwnedKv wide = twin.Decode(backend(), 200);
    OwnedKv rounded(scaled.model.geometry(), 200);
    for (uint32_t token = 1; token < 200; ++token) rounded.SetRow(token, wide.Row(token));
    for (const Layout layout : kAllLayouts)
      EXPECT_LT(RelativeSquaredError(scaled.Decode(backend(), 200, layout), rounded, scaled.range), 1e-6);
  }
}

TEST_P(Predictive, ScaledFloat8KeepsItsExactRowsAndIsRefusedIfItOverflows) {
  Geometry geometry = ScaledFloat8(AwkwardGeometry(DType::kBFloat16));
  ToyModel model(geometry);
  for (const char* group : {"group0", "group1", "group2"})
    model.SetTensor<float>(Concat(group, ".importance_by_distance"), {2}, {1e6, 1});
  const Coded coded(backend(), {0, 40}, Quality::kHigh, model);
  const OwnedKv decoded = coded.Decode(backend(), 40);
  for (const uint32_t token : {0U, 39U}) EXPECT_EQ(decoded.Bits({token, token + 1}), coded.kv.Bits({token, token + 1}));

  geometry.layers[1].value_scale = 3e38F;
  KvSlice slice = coded.FirstSpan(coded.kv);
  slice.geometry = &geometry;
  Bytes payload;
  EXPECT_TRUE(Fails(PredictiveCodec(backend(), coded.profile, coded.quality).Encode(slice, payload),
                    Code::kInvalidArgument, "not finite"));
}

TEST_P(Predictive, AnySegmentWorksAndTheFirstTokenIsExact) {
  for (const TokenRange range : {TokenRange{0, 1}, {0, 2}, {0, 33}, {1, 2}, {100, 103}, {255, 256}, {0, 256}}) {
    const Coded coded(backend(), range);
    const OwnedKv decoded = coded.Decode(backend(), range.end);
    EXPECT_LT(LargestError(decoded, coded.kv, range), ToyModel::Tolerance(Quality::kHigh));
    EXPECT_TRUE(range.begin == 0 ? decoded.Bits({0, 1}) == coded.kv.Bits({0, 1}) : decoded.Untouched({0, range.begin}));
  }
}

TEST_P(Predictive, AReaderThatStopsEarlyGetsTheSameRowsAndNoOthers) {
  const Coded coded(backend(), {0, 200});
  const OwnedKv whole = coded.Decode(backend(), 200);
  for (const uint32_t stop : {1U, 16U, 112U, 192U}) {
    const OwnedKv part = coded.Decode(backend(), stop);
    EXPECT_EQ(part.Bits({0, stop}), whole.Bits({0, stop}));
    EXPECT_TRUE(part.Untouched({stop, 200}));
  }
}

TEST_P(Predictive, ItsFramesDecodeToTheSameSymbolsOnEveryBackend) {
  const Coded coded(backend(), {0, 256}, Quality::kHigh, ToyModel(DType::kFloat32));
  const KvSlice slice = coded.FirstSpan(coded.kv);
  const auto coding = Must(PredictiveCodec(backend(), coded.profile, coded.quality).CodingOf(slice.part));
  const std::vector<int16_t> symbols = SentSymbols(coding, Must(Analyse(coding, slice, {}, {})).groups);

  const OwnedKv ours = coded.Decode(backend(), 256);
  for (const Backend* reader : AvailableBackends()) {
    // Frames share the thread's workspace, so another prompt goes through it first.
    const Coded other(*reader, {256, 300}, Quality::kLow);
    EXPECT_EQ(SentSymbols(coding, coded.Fields(*reader).groups), symbols) << reader->name();
    EXPECT_LT(LargestError(coded.Decode(*reader, 256), ours, coded.range), 1e-5) << reader->name();
  }
}

TEST_P(Predictive, TokensThatCostMoreGetFinerSteps) {
  const predictive::Payload fields = Coded(backend(), {1, 100}).Fields(backend());
  const auto& headers = fields.groups[1].headers;
  const auto body = std::span(headers).first(97);
  const auto [coarsest, finest] = std::ranges::minmax(body, {}, &predictive::TokenHeader::level);
  EXPECT_EQ(coarsest.level, predictive::kUnitLevel);
  EXPECT_EQ(finest.level, predictive::kUnitLevel + 1);
  EXPECT_GE(headers.back().level, predictive::kUnitLevel + 2);
  EXPECT_FALSE(fields.refined);
}

TEST_P(Predictive, Float8GetsTheNextFinerLevelWhereItsRoundingCounts) {
  for (const Quality quality : kLossyQualities) {
    const auto levels = [&](DType dtype) {
      std::vector<int> all;
      for (const auto& group : Coded(backend(), {1, 60}, quality, ToyModel(dtype)).Fields(backend()).groups) {
        for (const predictive::TokenHeader& header : group.headers) all.push_back(header.level);
      }
      return all;
    };
    std::vector<int> expected = levels(DType::kBFloat16);
    for (int& level : expected) level += quality == Quality::kHigh ? 1 : 0;
    EXPECT_EQ(levels(DType::kFloat8E4M3), expected);
    for (int& level : expected) level += quality == Quality::kMedium ? 1 : 0;
    EXPECT_EQ(levels(DType::kFloat8E5M2), expected);
  }
}

TEST_P(Predictive, ARowWhoseErrorWouldCostTooMuchIsStoredAsItIs) {
  ToyModel model(DType::kFloat32);
  for (const char* group : {"group0", "group1", "group2"})
    model.SetTensor<float>(Concat(group, ".importance_by_distance"), {2}, {1e6, 1});
  Coded coded(backend(), {0, 40}, Quality::kHigh, model);
  std::vector<float> row = coded.kv.Row(20);
  row[77] = 1e5F;
  coded.kv.SetRow(20, row);
  Must(coded.Encode(backend()));
  const OwnedKv decoded = coded.Decode(backend(), 40);
  EXPECT_EQ(decoded.Bits({39, 40}), coded.kv.Bits({39, 40}));
  EXPECT_EQ(decoded.Row(20)[77], 1e5F);
  EXPECT_LT(LargestError(decoded, coded.kv, {0, 40}), ToyModel::Tolerance(Quality::kHigh));
  EXPECT_TRUE(coded.Decode(backend(), 16).Untouched({16, 40}));
}

TEST_P(Predictive, TheGuardSeesWhatDroppedColumnsHeldAndSpendsBitsOnIt) {
  ToyModel model;
  std::vector<int32_t> columns(predictive::kLevels, 192);
  std::fill_n(columns.begin(), predictive::kUnitLevel + 2, 160);
  model.SetTensor("low.group0.columns", {columns.size()}, columns);
  const Coded guarded(backend(), {0, 256}, Quality::kLow, model);
  model.Fill("low.group0.allowed_error", predictive::kLevels, 1e30F);
  const Coded unguarded(backend(), {0, 256}, Quality::kLow, model);

  const PredictiveCodec codec(backend(), guarded.profile, Quality::kLow);
  EXPECT_TRUE(codec.WasRefined(guarded.payloads[0]));
  EXPECT_FALSE(codec.WasRefined(unguarded.payloads[0]));
  EXPECT_GT(guarded.payloads[0].size(), unguarded.payloads[0].size());
  EXPECT_LT(RelativeSquaredError(guarded.Decode(backend(), 256), guarded.kv, guarded.range),
            0.75 * RelativeSquaredError(unguarded.Decode(backend(), 256), guarded.kv, guarded.range));
}

TEST_P(Predictive, RefusesKvThatIsNotFiniteOrThatNoRefinementHolds) {
  for (const float odd : {NAN, INFINITY, 3e38F}) {
    Coded coded(backend(), {0, 40}, Quality::kHigh, ToyModel(DType::kFloat32));
    std::vector<float> row = coded.kv.Row(20);
    row[77] = odd;
    coded.kv.SetRow(20, row);
    EXPECT_TRUE(Fails(coded.Encode(backend()), Code::kInvalidArgument, "not finite")) << odd;
    EXPECT_TRUE(coded.payloads[0].empty());
  }
  Coded coded(backend(), {0, 40});
  for (uint32_t token = 0; token < 40; ++token) {
    std::vector<float> row = coded.kv.Row(token);
    for (float& value : row) value *= 300;
    coded.kv.SetRow(token, row);
  }
  EXPECT_TRUE(Fails(coded.Encode(backend()), Code::kInvalidArgument, "far outside"));
}

TEST_P(Predictive, WithoutIdsItFindsTheTokensFromTheirKv) {
  Coded coded(backend(), {0, 100});
  const std::vector<Token> truth = coded.tokens;
  const size_t with_ids = coded.payloads[0].size();
  coded.unknown_ids = {{0, 30}, {50, 99}};
  for (const TokenRange range : coded.unknown_ids) std::fill_n(&coded.tokens[range.begin], range.size(), 0);
  coded.tokens[40] = ToyModel::kVocabulary;
  Must(coded.Encode(backend()));

  const std::vector<predictive::StandIn> stand_ins = coded.Fields(backend()).stand_ins;
  EXPECT_EQ(stand_ins.size(), 29 + 1 + 49);
  for (const predictive::StandIn& stand_in : stand_ins) EXPECT_EQ(stand_in.id, truth[stand_in.row + 1]);
  EXPECT_EQ(coded.payloads[0].size(), with_ids + 13 + 3 * stand_ins.size());
  EXPECT_LT(LargestError(coded.Decode(backend(), 64), coded.kv, {0, 64}), ToyModel::Tolerance(Quality::kHigh));

  coded.tokens[45] = ToyModel::kVocabulary;
  const OwnedKv target(coded.model.geometry(), 100);
  const PredictiveCodec codec(backend(), coded.profile, coded.quality);
  EXPECT_TRUE(Fails(codec.Decode(coded.payloads[0], coded.FirstSpan(target), 100), Code::kDamaged, "vocabulary"));
  EXPECT_TRUE(target.Untouched({0, 100}));
}

TEST_P(Predictive, APayloadThatFailsWritesNothing) {
  const Coded coded(backend(), {0, 48});
  const PredictiveCodec codec(backend(), coded.profile, coded.quality);
  Random random(4);
  int refused = 0;
  for (int trial = 0; trial < 100; ++trial) {
    Bytes payload = coded.payloads[0];
    const auto place = random.Between<size_t>(0, payload.size() - 1);
    if (trial % 4 == 0) {
      payload.resize(place);
    } else {
      payload[place] ^= random.Between<uint8_t>(1, 255);
    }
    const OwnedKv target(coded.model.geometry(), 48);
    if (codec.Decode(payload, coded.FirstSpan(target), 48).code() == Code::kDamaged) {
      ++refused;
      ASSERT_TRUE(target.Untouched({0, 48}));
    }
  }
  // What the stream cannot notice, such as a change to the exact token, is the frame's checksum's to find.
  EXPECT_GT(refused, 70);
}

TEST_P(Predictive, RefusesAPayloadOfAnotherQualityOrPart) {
  const Coded coded(backend(), {0, 48}, Quality::kLow);
  const OwnedKv target(coded.model.geometry(), 48);
  const PredictiveCodec codec(backend(), coded.profile, Quality::kHigh);
  EXPECT_TRUE(Fails(codec.Decode(coded.payloads[0], coded.FirstSpan(target), 48), Code::kDamaged, "quality"));
  EXPECT_TRUE(Fails(codec.Decode(coded.payloads[0], coded.Slice(target, {0, 1, 0, 3}), 48), Code::kDamaged, "spans"));
}

INSTANTIATE_TEST_SUITE_P(, Predictive, testing::ValuesIn(AvailableBackends()), BackendName);

TEST(CodecChoice, ExactIsNeverServedByALossyCodec) {
  EXPECT_EQ(Must(ChooseCodec(Quality::kExact, std::nullopt)), CodecId::kExact);
  EXPECT_EQ(Must(ChooseCodec(Quality::kExact, std::nullopt, true)), CodecId::kLadder);
  EXPECT_EQ(Must(ChooseCodec(Quality::kLow, std::nullopt)), CodecId::kPredictive);
  EXPECT_EQ(Must(ChooseCodec(Quality::kHigh, std::nullopt, true, DType::kFloat8E4M3)), CodecId::kPredictive);
  EXPECT_EQ(Must(ChooseCodec(Quality::kHigh, std::nullopt, true, DType::kFloat8E5M2)), CodecId::kExact);
  EXPECT_EQ(Must(ChooseCodec(Quality::kHigh, CodecId::kPredictive, true, DType::kFloat8E5M2)), CodecId::kExact);
  EXPECT_EQ(Must(ChooseCodec(Quality::kMedium, std::nullopt, true, DType::kFloat8E5M2)), CodecId::kPredictive);
  EXPECT_EQ(Must(ChooseCodec(Quality::kLow, CodecId::kRaw)), CodecId::kRaw);
  const auto profile = Must(ToyModel().MakeProfile());
  const Backend& backend = *AvailableBackends().front();
  EXPECT_TRUE(
      Fails(MakeCodec(CodecId::kPredictive, Quality::kExact, profile, backend), Code::kInvalidArgument, "lossy"));
  EXPECT_TRUE(Fails(MakeCodec(CodecId::kPredictive, Quality::kHigh, nullptr, backend), Code::kInvalidArgument,
                    "needs a profile"));
}

}  // namespace
}  // namespace kvtrie::test
