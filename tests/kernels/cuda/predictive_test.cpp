#include "kernels/codecs/predictive/predictive.h"

#include <deque>
#include <numeric>
#include <ranges>
#include <set>

#include "kernels/backends/choice.h"
#include "kernels/codecs/predictive/payload.h"
#include "tests/kernels/cuda/gpu_rig.h"
#include "tests/support/random.h"
#include "tests/support/toy_model.h"

namespace kvtrie::test {
namespace {

// One prompt of a toy model, on the GPU.
struct Prompted {
  Prompted(ToyModel toy, uint32_t length, Quality level = Quality::kHigh, const Backend& backend = ScalarBackend())
      : model(std::move(toy)),
        profile(Must(model.MakeProfile())),
        codec(backend, profile, level),
        gpu(OpenWhole(model.geometry())),
        tokens(ToyModel::Text(7, length)),
        kv(model.Prefill(tokens, Layout::kPagedFused)),
        quality(level) {}

  [[nodiscard]] KvSlice Slice(const KvView& view, TokenRange range, const Part& part) const {
    return {&model.geometry(), &view, part, range, tokens, unknown_ids};
  }

  [[nodiscard]] OwnedKv Copy() const {
    OwnedKv copy(model.geometry(), kv.view().tokens, Layout::kPagedFused);
    for (uint32_t token = 0; token < kv.view().tokens; ++token) copy.SetBits(token, kv.Bits({token, token + 1}));
    return copy;
  }

  // A payload for each span, from the GPU or the CPU.
  [[nodiscard]] std::vector<Bytes> Encode(TokenRange range, bool on_gpu) const {
    const GpuKv source(Copy());
    std::vector<Bytes> payloads;
    for (const Part& part : profile->Parts()) {
      payloads.push_back(on_gpu ? Must(EncodeOnGpu(*gpu, codec, Slice(source.view(), range, part)))
                                : EncodeOnCpu(codec, Slice(kv.view(), range, part)));
    }
    return payloads;
  }

  // Checks that both sides decode the payloads alike, and returns the CPU's rows.
  OwnedKv DecodeBoth(const std::vector<Bytes>& payloads, TokenRange range, uint32_t stop,
                     Layout layout = Layout::kPaged) {
    OwnedKv on_cpu(model.geometry(), range.end);
    GpuKv on_gpu(OwnedKv(model.geometry(), range.end, layout));
    for (size_t span = 0; span < payloads.size(); ++span) {
      KvSlice slice = Slice(on_cpu.view(), range, profile->Parts()[span]);
      slice.prompt = slice.prompt.first(stop);
      Must(codec.Decode(payloads[span], slice, stop));
      slice.view = &on_gpu.view();
      Must(DecodeOnGpu(*gpu, codec, payloads[span], slice, stop));
    }
    const OwnedKv& read = on_gpu.Read();
    // Half precision leaves an error of about 2^-12, which may then round an element the other way.
    const DType dtype = model.geometry().dtype;
    const double last_place = dtype == DType::kBFloat16 ? 0x1p-8 : 0x1p-11;
    EXPECT_LT(RelativeSquaredError(read, on_cpu, {range.begin, stop}),
              0x1p-11 * (ElementBytes(dtype) == 1 ? 0x1p-3 : last_place));
    EXPECT_TRUE(read.Untouched({0, range.begin}) && read.Untouched({stop, range.end}));
    exact_on_gpu.clear();
    for (uint32_t token = range.begin; token < stop; ++token) {
      if (read.Bits({token, token + 1}) == kv.Bits({token, token + 1})) exact_on_gpu.push_back(token);
    }
    return on_cpu;
  }

  // Frames cross both ways, and the GPU's are as small and as near the source as the CPU's.
  std::vector<Bytes> ExpectTwins(TokenRange range, uint32_t stop, Layout layout = Layout::kPaged) {
    const std::vector<Bytes> theirs = Encode(range, false);
    std::vector<Bytes> ours = Encode(range, true);
    const double their_error = RelativeSquaredError(DecodeBoth(theirs, range, stop, layout), kv, {range.begin, stop});
    const double our_error = RelativeSquaredError(DecodeBoth(ours, range, stop, layout), kv, {range.begin, stop});
    const double slack = range.size() < 16 ? 0.25 : 0.05;
    EXPECT_LE(our_error, (1 + 2 * slack) * their_error);  // The CPU rounds its residuals more coarsely.
    for (size_t span = 0; span < ours.size(); ++span) {
      const auto size = static_cast<double>(theirs[span].size());
      EXPECT_NEAR(static_cast<double>(ours[span].size()), size, slack / 4 * size + 8);
      EXPECT_EQ(codec.WasRefined(ours[span]), codec.WasRefined(theirs[span]));
    }
    return ours;
  }

  [[nodiscard]] predictive::Payload Fields(ByteSpan payload, TokenRange range) const {
    const Part part = profile->Parts()[0];
    return Must(ReadPayload(Must(codec.CodingOf(part)), Slice(kv.view(), range, part), payload));
  }

  ToyModel model;
  std::shared_ptr<const Profile> profile;
  PredictiveCodec codec;
  std::unique_ptr<Accelerator> gpu;
  std::vector<Token> tokens;
  OwnedKv kv;
  Quality quality;
  std::vector<TokenRange> unknown_ids;
  std::vector<uint32_t> exact_on_gpu;  // The tokens that the last decoding gave bit for bit.
};

TEST(GpuPredictive, IsTheScalarCodecsTwinInEveryDtype) {
  for (size_t index = 0; index < kAllDTypes.size(); ++index) {
    SCOPED_TRACE(DTypeName(kAllDTypes.at(index)));
    Prompted(ToyModel(kAllDTypes.at(index)), 330, kLossyQualities.at(index % 3))
        .ExpectTwins({256, 330}, 320, kEngineLayouts.at(index));
  }
}

TEST(GpuPredictive, IsTheScalarCodecsTwinWithACodedFirstToken) {
  ToyModel toy;
  toy.ModelFirstToken();
  Prompted prompt(std::move(toy), 50);
  const std::vector<Bytes> payloads = prompt.ExpectTwins({0, 50}, 48);
  EXPECT_EQ(payloads[0].front(), predictive::kShrunkPayloadVersion);
  EXPECT_EQ(prompt.Fields(payloads[0], {0, 50}).first_token,
            prompt.Fields(prompt.Encode({0, 50}, false)[0], {0, 50}).first_token);
}

// Heads that fill octets, and heads whose columns go one by one.
TEST(GpuPredictive, IsTheScalarCodecsTwinInScaledFloat8) {
  for (const auto& [dtype, layout] :
       {std::pair(DType::kFloat8E4M3, Layout::kPagedFused), {DType::kFloat8E5M2, Layout::kPagedKeysTransposed}}) {
    SCOPED_TRACE(DTypeName(dtype));
    Prompted prompt(ToyModel(ScaledFloat8(AwkwardGeometry(dtype), dtype)), 70);
    prompt.unknown_ids = {{20, 30}};
    const std::vector<Bytes> payloads = prompt.ExpectTwins({0, 70}, 64, layout);
    EXPECT_THAT(prompt.exact_on_gpu, testing::Contains(0));
    EXPECT_LT(LargestError(prompt.DecodeBoth(payloads, {0, 70}, 70), prompt.kv, {0, 70}),
              ToyModel::Tolerance(Quality::kHigh, dtype));
  }
}

TEST(GpuPredictive, WhatIsTooLargeForItsScaleSaturatesAsOnTheCpu) {
  const std::vector<Bytes> payloads = Prompted(ToyModel(), 30).Encode({1, 30}, false);
  Geometry geometry = AwkwardGeometry(DType::kFloat8E4M3);
  for (LayerGeometry& layer : geometry.layers) layer.key_scale = layer.value_scale = 1e-3F;
  const std::vector<float> row = Prompted(ToyModel(geometry), 30).DecodeBoth(payloads, {1, 30}, 30).Row(29);
  EXPECT_EQ(std::ranges::max(row), kE4M3.largest * 1e-3F);
}

// Its octets turn by halves, by neighbours, in part and not at all, and the last layer's lie across heads.
TEST(GpuPredictive, MovesEightColumnsAtOnceUnderEveryKindOfRope) {
  for (size_t index = 0; index < kAllDTypes.size(); ++index) {
    Geometry geometry = AwkwardGeometry(kAllDTypes.at(index));
    geometry.layers[0].rope.frequencies.resize(index % 2 == 0 ? 16 : 12);
    geometry.layers[1].key_dim = 48;
    geometry.layers[1].value_dim = 16;
    geometry.layers[2] = {3, 8, 8};
    geometry.layers[3] = {3, 12, 0};
    SCOPED_TRACE(DTypeName(geometry.dtype));
    Prompted(ToyModel(geometry), 43).ExpectTwins({0, 43}, 38, kAllLayouts.at(index % kAllLayouts.size()));
  }
}

TEST(GpuPredictive, AnySegmentWorksAndTheFirstTokenIsExact) {
  Prompted prompt(ToyModel(DType::kFloat32), 256);
  for (const auto& [range, stop] : {std::pair<TokenRange, uint32_t>{{0, 1}, 1},
                                    {{0, 2}, 2},
                                    {{0, 34}, 1},
                                    {{1, 2}, 2},
                                    {{100, 133}, 133},
                                    {{0, 256}, 256}}) {
    SCOPED_TRACE(Concat(range.begin, ' ', range.end));
    prompt.ExpectTwins(range, stop);
    EXPECT_EQ(prompt.exact_on_gpu, std::vector<uint32_t>(range.begin == 0 ? 1 : 0));
  }
}

TEST(GpuPredictive, ChoosesTheHeadersThatTheCpuDoes) {
  Prompted prompt(ToyModel(), 200);
  const std::vector<predictive::GroupSymbols> ours = prompt.Fields(prompt.Encode({0, 200}, true)[0], {0, 200}).groups;
  const std::vector<predictive::GroupSymbols> theirs =
      prompt.Fields(prompt.Encode({0, 200}, false)[0], {0, 200}).groups;
  size_t other_energies = 0;
  for (size_t group = 0; group < ours.size(); ++group) {
    for (size_t row = 0; row < 199; ++row) {
      EXPECT_EQ(ours[group].headers[row].level, theirs[group].headers[row].level);
      other_energies += ours[group].headers[row].energy != theirs[group].headers[row].energy ? 1U : 0U;
    }
  }
  EXPECT_LT(other_energies, 80);
}

// The toy's own network reads only the token.
TEST(GpuPredictive, WeighsTokensByTheirKvAndPositionAsTheCpuDoes) {
  ToyModel model;
  Random random(3);
  for (const char* name : {"group0.importance_bias", "group0.importance_energy", "group1.importance_energy",
                           "span0.position_importance"}) {
    std::vector<float> values(predictive::kHiddenUnits);
    for (float& value : values) value = random.Normal(0.01F);
    model.SetTensor(name, {values.size()}, values);
  }
  const PackedWeights survey(192, 70, [&](size_t, size_t column) { return column < 64 ? random.Between(-1, 1) : 0; });
  model.SetTensor("group0.survey", {survey.panels, survey.quads * 64}, survey.bytes);
  model.SetTensor<float>("group0.importance_offsets", {2}, {-3, 0.01F});
  Prompted prompt(std::move(model), 120);
  const auto levels = [&](bool on_gpu) {
    std::vector<int> all;
    const std::vector<Bytes> payloads = prompt.Encode({0, 120}, on_gpu);
    for (const predictive::GroupSymbols& group : prompt.Fields(payloads[0], {0, 120}).groups) {
      for (const predictive::TokenHeader& header : group.headers) all.push_back(header.level);
    }
    return all;
  };
  const std::vector<int> ours = levels(true);
  const std::vector<int> theirs = levels(false);
  EXPECT_GT(std::ranges::max(theirs) - std::ranges::min(theirs), 2);
  EXPECT_LT(std::inner_product(ours.begin(), ours.end(), theirs.begin(), 0, std::plus(), std::not_equal_to()), 10);
}

TEST(GpuPredictive, RotatesAsTheCpuDoesAtTheLastPosition) {
  constexpr TokenRange kRange = {kMaxPromptTokens - 12, kMaxPromptTokens};
  const Prompted prompt(ToyModel(DType::kFloat32), 12);
  std::vector<Token> tokens(kRange.end);
  OwnedKv on_cpu(prompt.model.geometry(), 12, Layout::kPaged);
  GpuKv on_gpu(OwnedKv(prompt.model.geometry(), 12, Layout::kPaged));
  std::array views = {prompt.kv.view(), on_cpu.view(), on_gpu.view()};
  for (KvView& view : views) view.pages.resize(kRange.end / view.page_tokens + 1);  // All are the one page.
  for (const Part& part : prompt.profile->Parts()) {
    const auto slice = [&](size_t view) {
      return KvSlice{&prompt.model.geometry(), &views.at(view), part, kRange, tokens};
    };
    Bytes payload;
    ToyModel lenient(DType::kFloat32);
    for (const char* group : {"0", "1", "2"})
      lenient.Fill(Concat("low.group", group, ".allowed_error"), predictive::kLevels, 1e9F);
    const PredictiveCodec codec(ScalarBackend(), Must(lenient.MakeProfile()), Quality::kLow);
    Must(codec.Encode(slice(0), payload));
    Must(codec.Decode(payload, slice(1), kRange.end));
    Must(DecodeOnGpu(*prompt.gpu, codec, payload, slice(2), kRange.end));
  }
  EXPECT_LT(RelativeSquaredError(on_gpu.Read(), on_cpu, {0, 12}), 1e-6);
}

TEST(GpuPredictive, ALargeFrameOfEitherWriterHasSeveralStreamsThatBothRead) {
  Geometry geometry = AwkwardGeometry(DType::kBFloat16);
  geometry.layers[0].heads = 8;
  Prompted prompt(ToyModel(geometry), 256, Quality::kHigh, *AvailableBackends().front());
  for (const Bytes& payload : {prompt.ExpectTwins({0, 256}, 256)[0], prompt.Encode({0, 256}, false)[0]}) {
    FieldReader reader(ByteSpan(payload).subspan(4 + 2 * geometry.Width(0, 2) + 2));
    size_t streams = 0;
    for (; !reader.rest().empty() && !reader.overran(); ++streams) rans::Cursor::Delimit(reader);
    EXPECT_EQ(streams, 3);
  }
}

// The spans differ in their groups, and in how many frames they have.
TEST(GpuPredictive, OnePassDecodesAllSpansAsEachDoesAloneAndLeavesADamagedFrameOut) {
  Prompted prompt(ToyModel(), 90);
  const Geometry& geometry = prompt.model.geometry();
  GpuKv together(OwnedKv(geometry, 90, Layout::kPagedFused));
  GpuKv apart(OwnedKv(geometry, 90, Layout::kPagedFused));
  const std::vector<Part> parts = prompt.profile->Parts();
  std::deque<Bytes> payloads;
  std::vector<DecodeJob> jobs;
  for (const TokenRange range : {TokenRange{0, 40}, {40, 73}, {73, 90}}) {
    for (const Part& part : std::span(parts).first(range.begin == 40 ? 1 : 2) | std::views::reverse) {
      Bytes& payload = payloads.emplace_back(EncodeOnCpu(prompt.codec, prompt.Slice(prompt.kv.view(), range, part)));
      if (jobs.size() == 3) payload.back() ^= 1;
      std::ignore = DecodeOnGpu(*prompt.gpu, prompt.codec, payload, prompt.Slice(apart.view(), range, part), range.end);
      jobs.push_back({prompt.codec.spec(), prompt.Slice(together.view(), range, part), range.end, payload});
    }
  }
  prompt.gpu->Decode(jobs, Patiently());
  ASSERT_EQ(jobs.size(), 5);
  for (size_t index = 0; index < jobs.size(); ++index)
    EXPECT_EQ(jobs[index].status.code(), index == 3 ? Code::kDamaged : Code::kOk);
  EXPECT_LT(LargestError(together.Read(), prompt.kv, {0, 40}), ToyModel::Tolerance(Quality::kHigh));
  EXPECT_LT(LargestError(together.Read(), apart.Read(), {0, 90}), 0.02);
}

TEST(GpuPredictive, TokensWithoutIdsGetTheCpusStandIns) {
  Prompted prompt(ToyModel(), 90);
  prompt.unknown_ids = {{0, 9}, {40, 77}};
  prompt.tokens[85] = ToyModel::kVocabulary;
  const std::vector<Bytes> payloads = prompt.ExpectTwins({0, 90}, 90);
  const std::vector<predictive::StandIn> ours = prompt.Fields(payloads[0], {0, 90}).stand_ins;
  const std::vector<Bytes> on_cpu = prompt.Encode({0, 90}, false);
  const std::vector<predictive::StandIn> theirs = prompt.Fields(on_cpu[0], {0, 90}).stand_ins;
  ASSERT_EQ(ours.size(), 8 + 37 + 1);
  for (size_t index = 0; index < ours.size(); ++index) {
    EXPECT_EQ(ours[index].row, theirs[index].row);
    EXPECT_EQ(ours[index].id, theirs[index].id);
  }
}

TEST(GpuPredictive, OutliersEscapeAndHugeRowsAreStoredAsTheyAre) {
  Prompted prompt(ToyModel(), 100);
  std::vector<float> row = prompt.kv.Row(20);
  row[150] = 20;
  prompt.kv.SetRow(20, row);
  for (const uint32_t token : {1U, 50U, 99U}) prompt.kv.SetRow(token, std::vector(row.size(), 1e6F));
  const OwnedKv decoded = prompt.DecodeBoth(prompt.Encode({0, 100}, true), {0, 100}, 100);
  EXPECT_THAT(prompt.exact_on_gpu, testing::ElementsAre(0, 1, 50, 99));
  EXPECT_NEAR(decoded.Row(20)[150], 20, 0.2);
  prompt.DecodeBoth(prompt.Encode({0, 100}, false), {0, 100}, 96);
  EXPECT_THAT(prompt.exact_on_gpu, testing::ElementsAre(0, 1, 50));
}

TEST(GpuPredictive, TheGuardRefinesAsOnTheCpu) {
  ToyModel strict;
  for (const char* group : {"0", "1", "2"})
    strict.Fill(Concat("high.group", group, ".allowed_error"), predictive::kLevels, 2.5F);
  Prompted prompt(std::move(strict), 64);
  EXPECT_TRUE(prompt.codec.WasRefined(prompt.ExpectTwins({0, 64}, 64)[0]));
}

// The coarse levels leave out a sixth of the columns, which counts as dropped, and some of that as shared.
TEST(GpuPredictive, TheGuardCountsDroppedColumnsAsOnTheCpu) {
  std::set<std::string> verdicts;
  for (int step = 0; step < 12; ++step) {
    ToyModel model;
    model.SetTensor<int32_t>("low.group0.columns", {12}, {160, 160, 160, 160, 160, 160, 192, 224, 224, 224, 224, 224});
    model.Fill("low.group0.allowed_error", predictive::kLevels, 20 * std::pow(1.4F, static_cast<float>(step)));
    const Prompted prompt(std::move(model), 24, Quality::kLow);
    const GpuKv source(prompt.Copy());
    const Part part = prompt.profile->Parts()[0];
    const auto verdict = [&](const Status& status, ByteSpan payload) -> std::string {
      if (!status.ok()) return "refused";
      return prompt.codec.WasRefined(payload) ? "refined" : "usual";
    };
    Bytes theirs;
    const Status status = prompt.codec.Encode(prompt.Slice(prompt.kv.view(), {0, 24}, part), theirs);
    const Result<Bytes> ours = EncodeOnGpu(*prompt.gpu, prompt.codec, prompt.Slice(source.view(), {0, 24}, part));
    EXPECT_EQ(verdict(ours.status(), ours.ok() ? *ours : Bytes()), *verdicts.insert(verdict(status, theirs)).first)
        << step;
  }
  EXPECT_THAT(verdicts, testing::IsSupersetOf({"refined", "usual"}));
}

TEST(GpuPredictive, OneFramesRefusalLeavesTheOthersOfItsBatch) {
  Prompted prompt(ToyModel(), 80);
  prompt.kv.SetRow(25, {0, NAN});
  for (uint32_t token = 40; token < 50; ++token) prompt.kv.SetRow(token, std::vector(300, 1e6F));
  const GpuKv source(prompt.Copy());
  std::vector<EncodeJob> jobs;
  for (uint32_t first = 0; first < 80; first += 20)
    jobs.push_back({prompt.Slice(source.view(), {first, first + 20}, prompt.profile->Parts()[0])});
  jobs.push_back({prompt.Slice(source.view(), {0, 20}, prompt.model.geometry().Layers(0, 1))});
  prompt.gpu->Encode(prompt.codec.spec(), jobs, Patiently());
  EXPECT_TRUE(Fails(jobs[1].status, Code::kInvalidArgument, "not finite"));
  EXPECT_TRUE(Fails(jobs[2].status, Code::kInvalidArgument, "far outside"));
  EXPECT_TRUE(Fails(jobs[4].status, Code::kInvalidArgument, "spans"));
  for (const size_t index : {0U, 3U})
    EXPECT_EQ(jobs[index].out, Must(EncodeOnGpu(*prompt.gpu, prompt.codec, jobs[index].slice)));
}

}  // namespace
}  // namespace kvtrie::test
