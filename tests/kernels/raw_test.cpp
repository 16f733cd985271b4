#include "kernels/codecs/raw.h"

#include <numeric>

#include "common/base/coverage.h"
#include "tests/support/checks.h"
#include "tests/support/toy_model.h"

namespace kvtrie::test {
namespace {

TEST(RawCodec, KeepsEverySixteenBitPatternBetweenLayouts) {
  const Geometry geometry = {DType::kFloat16, {{2, 64, 64, {}}}};
  std::vector<uint16_t> patterns(1 << 16);
  std::iota(patterns.begin(), patterns.end(), uint16_t{0});
  OwnedKv source(geometry, kBlockTokens, Layout::kPagedKeysTransposed);
  for (uint32_t token = 0; token < kBlockTokens; ++token)
    source.SetBits(token, BytesOf(std::span(patterns).subspan(size_t{256} * token, 256)));

  Bytes payload;
  Must(RawCodec().Encode({&geometry, &source.view(), geometry.whole(), {0, kBlockTokens}, {}}, payload));
  for (const Layout layout : {Layout::kHeadsFirst, Layout::kPaged, Layout::kPagedKeysTransposed}) {
    const OwnedKv target(geometry, kBlockTokens, layout);
    Must(
        RawCodec().Decode(payload, {&geometry, &target.view(), geometry.whole(), {0, kBlockTokens}, {}}, kBlockTokens));
    EXPECT_TRUE(std::ranges::equal(target.Bits({0, kBlockTokens}), BytesOf(std::span(patterns))));
  }
}

TEST(RawCodec, PartsOfHeadsAndLayersAddUpAndStopWhereAsked) {
  const ToyModel model(DType::kFloat32);
  const OwnedKv source = model.Prefill(ToyModel::Text(1, 100));
  const OwnedKv target(model.geometry(), 100, Layout::kPaged);
  for (const Part& part : {Part{0, 4, 0, 1}, {0, 1, 1, 3}, {1, 4, 1, 3}}) {
    Bytes payload;
    Must(RawCodec().Encode({&model.geometry(), &source.view(), part, {21, 100}, {}}, payload));
    Must(RawCodec().Decode(payload, {&model.geometry(), &target.view(), part, {21, 100}, {}}, 64));
  }
  EXPECT_EQ(target.Bits({21, 64}), source.Bits({21, 64}));
  EXPECT_TRUE(target.Untouched({0, 21}));
  EXPECT_TRUE(target.Untouched({64, 100}));
}

TEST(RawCodec, RefusesAPayloadOfAnotherSizeDtypeOrVersion) {
  const Geometry geometry = AwkwardGeometry(DType::kBFloat16);
  const OwnedKv kv(geometry, 4);
  const KvSlice slice = {&geometry, &kv.view(), geometry.whole(), {0, 4}, {}};
  Bytes payload;
  Must(RawCodec().Encode(slice, payload));
  EXPECT_TRUE(Fails(RawCodec().Decode(ByteSpan(payload).first(payload.size() - 1), slice, 4), Code::kDamaged, "shape"));
  payload[1] = static_cast<uint8_t>(DType::kFloat16);
  EXPECT_TRUE(Fails(RawCodec().Decode(payload, slice, 4), Code::kDamaged, "dtype"));
  payload[0] = 2;
  EXPECT_TRUE(Fails(RawCodec().Decode(payload, slice, 4), Code::kDamaged, "format 2"));
}

TEST(RawCodec, ItsPartsTileALargeModel) {
  const Geometry geometry = {DType::kBFloat16, std::vector<LayerGeometry>(31, {3, 64, 64, {}})};
  Coverage coverage(geometry.whole());
  const std::vector<Part> parts = RawCodec().Parts(geometry);
  for (const Part& part : parts) EXPECT_TRUE(coverage.Add(part));
  EXPECT_TRUE(coverage.complete());
  EXPECT_EQ(parts.size(), 7);
}

}  // namespace
}  // namespace kvtrie::test
