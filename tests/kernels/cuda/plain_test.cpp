// The codecs raw, exact and turbo.
#include "tests/kernels/cuda/gpu_rig.h"
#include "tests/support/random.h"

namespace kvtrie::test {
namespace {

// Gaussian, but with a stretch of tiny values for the deep tiers, and heads of noise that no tier can shorten.
OwnedKv MixedKv(const Geometry& geometry, uint32_t tokens, Layout layout) {
  OwnedKv kv = GaussianKv(geometry, tokens, layout);
  Random random(tokens);
  for (uint32_t token = 0; token < tokens; ++token) {
    std::vector<float> row = kv.Row(token);
    for (size_t column = 0; column < 40; ++column)
      row[column] = std::ldexp(row[column], -random.Between(0, 1) * random.Between(0, 20));
    kv.SetRow(token, row);
    Bytes bits = kv.Bits({token, token + 1});
    std::ranges::copy(random.Many<uint8_t>(40 * ElementBytes(geometry.dtype), 0, 255),
                      bits.end() - static_cast<ptrdiff_t>(40 * ElementBytes(geometry.dtype)));
    kv.SetBits(token, bits);
  }
  return kv;
}

// The GPU writes the CPU's bytes, and from those the CPU's rows and no others.
void ExpectTwins(Accelerator& gpu, const Codec& codec, GpuKv& source, Layout layout, TokenRange range, const Part& part,
                 uint32_t stop) {
  const OwnedKv& host = source.Read();
  const Bytes payload = EncodeOnCpu(codec, host.Slice(range, part));
  EXPECT_TRUE(Must(EncodeOnGpu(gpu, codec, source.Slice(range, part))) == payload);
  OwnedKv expected(host.geometry(), range.end, layout);
  Must(codec.Decode(payload, expected.Slice(range, part), stop));
  GpuKv target(OwnedKv(host.geometry(), range.end, layout));
  Must(DecodeOnGpu(gpu, codec, payload, target.Slice(range, part), stop));
  EXPECT_TRUE(target.Read().SameMemory(expected));
}

using GpuLossless = testing::TestWithParam<CodecId>;

TEST_P(GpuLossless, IsTheScalarCodecsTwinInEveryDtypeAndAtAwkwardSizes) {
  for (const DType dtype : kAllDTypes) {
    const Geometry geometry = AwkwardGeometry(dtype);
    const auto gpu = OpenWhole(geometry, 24 * kMiB);
    GpuKv source(MixedKv(geometry, 300, Layout::kPaged));
    for (const auto& [range, stop] : {std::pair<TokenRange, uint32_t>{{0, 256}, 256},
                                      {{0, 1}, 1},
                                      {{3, 34}, 16},
                                      {{256, 289}, 288},
                                      {{7, 12}, 12}}) {
      SCOPED_TRACE(Concat(DTypeName(dtype), ' ', range.begin, ' ', range.end));
      ExpectTwins(*gpu, *ScalarCodec(GetParam()), source, Layout::kHeadsFirst, range, geometry.whole(), stop);
    }
    ExpectTwins(*gpu, *ScalarCodec(GetParam()), source, Layout::kPaged, {0, 70}, {0, 3, 1, 2}, 70);
    ExpectTwins(*gpu, *ScalarCodec(GetParam()), source, Layout::kPaged, {0, 70}, geometry.Layers(3, 4), 70);
    ExpectTwins(*gpu, *ScalarCodec(GetParam()), source, Layout::kPaged, {0, 70}, {1, 2, 2, 3},
                70);  // It has no such head.
  }
}

TEST_P(GpuLossless, ReadsAndWritesEveryPagedLayout) {
  // Grouped heads, a latent, and the 656 bytes of a latent with its scales.
  for (const Geometry& geometry :
       {Geometry{DType::kBFloat16, {{2, 64, 64}, {3, 24, 20}}}, Geometry{DType::kBFloat16, {{1, 64, 512}}},
        Geometry{DType::kFloat8E4M3, {{1, 656, 0}}}}) {
    const auto gpu = OpenWhole(geometry, 24 * kMiB);
    for (const Layout layout : kEngineLayouts) {
      SCOPED_TRACE(static_cast<int>(layout));
      GpuKv source(MixedKv(geometry, 50, layout));
      ExpectTwins(*gpu, *ScalarCodec(GetParam()), source, layout, {5, 50}, geometry.whole(), 48);
    }
  }
}

TEST_P(GpuLossless, CutsMoreFramesThanFitIntoBatches) {
  const Geometry geometry = AwkwardGeometry(DType::kBFloat16);
  const auto gpu = OpenWhole(geometry, 3 * kMiB);
  const auto codec = ScalarCodec(GetParam());
  GpuKv source(GaussianKv(geometry, 700, Layout::kPaged));
  GpuKv target(OwnedKv(geometry, 700, Layout::kPaged));
  std::vector<EncodeJob> encoded;
  for (const TokenRange range : {TokenRange{0, 256}, {256, 300}, {300, 512}, {512, 700}}) {
    for (uint32_t layer = 0; layer < 4; ++layer)
      encoded.push_back({source.Slice(range, geometry.Layers(layer, layer + 1))});
  }
  gpu->Encode(codec->spec(), encoded, Patiently());
  std::vector<DecodeJob> decoded;
  for (const EncodeJob& job : encoded) {
    Must(job.status);
    decoded.push_back({codec->spec(), target.Slice(job.slice.range, job.slice.part), job.slice.range.end, job.out});
  }
  gpu->Decode(decoded, Patiently());
  EXPECT_EQ(target.Read().Bits({0, 700}), source.Read().Bits({0, 700}));
  EXPECT_TRUE(
      Fails(EncodeOnGpu(*gpu, *codec, source.Slice({0, 256}, geometry.whole())), Code::kExhausted, "gpu_memory"));
}

INSTANTIATE_TEST_SUITE_P(, GpuLossless, testing::Values(CodecId::kRaw, CodecId::kExact),
                         [](const auto& named) { return named.param == CodecId::kRaw ? "raw" : "exact"; });

// Stretches of small values fill the later tiers in bursts, across the ends of steps and of quarters.
TEST(GpuExact, IsTheScalarCodecsTwinHoweverTheEscapesLie) {
  Random random(2);
  for (size_t round = 0; round < 60; ++round) {
    SCOPED_TRACE(round);
    const auto dim = random.Between<uint32_t>(1, 20) * (round % 3 == 0 ? 7 : 8);
    const Geometry geometry = {kAllDTypes.at(round % kAllDTypes.size()), {{2, dim, 0}}};
    const auto tokens = random.Between<uint32_t>(20, kBlockTokens);
    OwnedKv kv = GaussianKv(geometry, tokens, Layout::kPagedFused);
    for (uint32_t token = 0, depth = 0; token < tokens; ++token) {
      if (random.Between(0, 9) == 0) depth = random.Between(0U, 1U) * random.Between(0U, 16U);
      std::vector<float> row = kv.Row(token);
      for (float& value : row) value = std::ldexp(round % 2 == 0 ? value : 1, -static_cast<int>(depth));
      kv.SetRow(token, row);
    }
    GpuKv source(std::move(kv));
    ExpectTwins(*OpenWhole(geometry, 24 * kMiB), *ScalarCodec(CodecId::kExact), source, Layout::kPagedFused,
                {0, tokens}, geometry.whole(), random.Between<uint32_t>(1, tokens));
  }
}

TEST(GpuExact, KeepsEveryPatternOf16Bits) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    // Each lies among ones, so that its chunk is coded and not stored.
    const Geometry geometry = {dtype, {{1, 2048, 0}}};
    OwnedKv kv(geometry, 256);
    for (uint32_t token = 0; token < 256; ++token) {
      std::vector<uint16_t> row(2048, 0x3C00);
      for (size_t index = 0; index < 256; ++index)
        row[8 * index + index % 8] = static_cast<uint16_t>(token << 8 | index);
      kv.SetBits(token, BytesOf(std::span(row)));
    }
    ASSERT_LT(EncodeOnCpu(*ScalarCodec(CodecId::kExact), kv.Slice({0, 256})).size(), 256 * 4096);
    GpuKv source(std::move(kv));
    ExpectTwins(*OpenWhole(geometry), *ScalarCodec(CodecId::kExact), source, Layout::kPaged, {0, 256}, geometry.whole(),
                256);
  }
}

TEST(GpuTurbo, FramesCrossBothWaysAndDifferFromTheCpusOnlyByRounding) {
  for (const auto& [dtype, widths] : {std::pair<DType, TurboWidths>{DType::kFloat32, {4, 2}},
                                      {DType::kBFloat16, {3, 4}},
                                      {DType::kFloat16, {2, 3}},
                                      {DType::kFloat8E4M3, {4, 4}},
                                      {DType::kFloat8E5M2, {3, 3}}}) {
    const Geometry geometry = AwkwardGeometry(dtype);
    const auto gpu = OpenWhole(geometry, 24 * kMiB);
    const auto codec = ScalarCodec(CodecId::kTurbo, Quality::kLow, nullptr, widths);
    OwnedKv kv = GaussianKv(geometry, 300, Layout::kPagedKeysTransposed);
    kv.SetRow(9, {});
    GpuKv source(std::move(kv));
    for (const auto& [range, stop] : {std::pair<TokenRange, uint32_t>{{0, 45}, 32}, {{2, 3}, 3}, {{256, 269}, 269}}) {
      SCOPED_TRACE(Concat(DTypeName(dtype), ' ', range.begin));
      const Bytes ours = Must(EncodeOnGpu(*gpu, *codec, source.Slice(range, geometry.whole())));
      const Bytes theirs = EncodeOnCpu(*codec, source.Read().Slice(range));
      EXPECT_EQ(ours.size(), theirs.size());
      OwnedKv expected(geometry, 300);
      OwnedKv on_cpu(geometry, 300);
      GpuKv on_gpu(OwnedKv(geometry, 300, Layout::kPagedFused));
      Must(codec->Decode(theirs, expected.Slice(range), stop));
      Must(codec->Decode(ours, on_cpu.Slice(range), stop));
      Must(DecodeOnGpu(*gpu, *codec, theirs, on_gpu.Slice(range, geometry.whole()), stop));
      EXPECT_LT(RelativeSquaredError(on_cpu, expected, {range.begin, stop}), 1e-3);
      EXPECT_LT(RelativeSquaredError(on_gpu.Read(), expected, {range.begin, stop}), 1e-5);
      EXPECT_TRUE(on_gpu.Read().Untouched({0, range.begin}) && on_gpu.Read().Untouched({stop, 300}));
    }
  }
}

TEST(GpuTurbo, RefusesWhatIsNotFiniteAndSaysWhenItHasNoKernels) {
  const Geometry geometry = AwkwardGeometry(DType::kBFloat16);
  const auto codec = ScalarCodec(CodecId::kTurbo, Quality::kHigh);
  for (const uint32_t token : {1U, 6U}) {
    OwnedKv kv = GaussianKv(geometry, 8);
    kv.SetRow(token, {1, INFINITY});
    const GpuKv source(std::move(kv));
    EXPECT_TRUE(Fails(EncodeOnGpu(*OpenWhole(geometry, 6 * kMiB), *codec, source.Slice({0, 8}, geometry.whole())),
                      Code::kInvalidArgument, "not finite"));
  }
  EXPECT_TRUE(Fails(
      OpenWhole({DType::kBFloat16, {{1, 1025, 0}}}, kMiB)->Prepare(codec->spec(), Direction::kEncode, Patiently()),
      Code::kExhausted, "no kernels"));
}

}  // namespace
}  // namespace kvtrie::test
