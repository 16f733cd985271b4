// What raw, exact and turbo all promise, on each back end.
#include "common/base/coverage.h"
#include "kernels/backends/choice.h"
#include "kernels/codecs/registry.h"
#include "tests/support/checks.h"
#include "tests/support/owned_kv.h"
#include "tests/support/random.h"

namespace kvtrie::test {
namespace {

using CodecOnBackend = std::tuple<std::string, const Backend*>;

class AnyCodec : public testing::TestWithParam<CodecOnBackend> {
 protected:
  static std::shared_ptr<const Codec> CodecOn(const Backend& backend) {
    return Must(MakeCodec(Must(ParseCodec(std::get<0>(GetParam()))), Quality::kHigh, nullptr, backend));
  }

  void ExpectRestored(const OwnedKv& restored, const OwnedKv& source, TokenRange range) const {
    if (codec->id() == CodecId::kTurbo) {
      EXPECT_LT(RelativeSquaredError(restored, source, range), 0.016);
    } else {
      EXPECT_EQ(restored.Bits(range), source.Bits(range));
    }
  }

  const std::shared_ptr<const Codec> codec = CodecOn(*std::get<1>(GetParam()));
};

TEST_P(AnyCodec, CarriesEveryDtypeToAnotherLayoutAndBackEnd) {
  constexpr TokenRange kRange = {1, 38};
  size_t turn = 0;
  for (const DType dtype : kAllDTypes) {
    for (const Backend* reader : AvailableBackends()) {
      const OwnedKv source = GaussianKv(AwkwardGeometry(dtype), kRange.end, kAllLayouts.at(turn % 3));
      const OwnedKv target(source.geometry(), kRange.end, kAllLayouts.at((turn + turn / 3) % 3));
      ++turn;
      Bytes payload;
      Must(codec->Encode(source.Slice(kRange), payload));
      Must(CodecOn(*reader)->Decode(payload, target.Slice(kRange), kRange.end));
      ExpectRestored(target, source, kRange);
    }
  }
}

TEST_P(AnyCodec, PartsOfHeadsAndLayersAddUpAndStopWhereAsked) {
  const OwnedKv source = GaussianKv(AwkwardGeometry(DType::kFloat32), 60);
  for (const auto& [range, stop] : {std::pair<TokenRange, uint32_t>{{21, 60}, 48}, {{0, 60}, 2}, {{59, 60}, 60}}) {
    const OwnedKv target(source.geometry(), 60, Layout::kPaged);
    for (const Part& part : {Part{0, 4, 0, 1}, {0, 1, 1, 3}, {1, 2, 1, 3}, {2, 4, 1, 3}}) {
      Bytes payload;
      Must(codec->Encode(source.Slice(range, part), payload));
      Must(codec->Decode(payload, target.Slice(range, part), stop));
    }
    ExpectRestored(target, source, {range.begin, stop});
    EXPECT_TRUE(target.Untouched({0, range.begin}));
    EXPECT_TRUE(target.Untouched({stop, 60}));
  }
}

TEST_P(AnyCodec, AppendsToWhatIsThere) {
  const OwnedKv source = GaussianKv(AwkwardGeometry(DType::kBFloat16), 9);
  Bytes alone;
  Bytes appended = {1, 2, 3};
  Must(codec->Encode(source.Slice({0, 9}), alone));
  Must(codec->Encode(source.Slice({0, 9}), appended));
  alone.insert(alone.begin(), {1, 2, 3});
  EXPECT_EQ(appended, alone);
}

TEST_P(AnyCodec, RefusesEveryTruncationAnExtraByteAndAnotherVersionOrDtype) {
  const OwnedKv source = GaussianKv({DType::kBFloat16, {{1, 67, 5, {}}}}, 9);
  const OwnedKv target(source.geometry(), 9);
  for (const KvSlice& slice : {source.Slice({2, 9}), source.Slice({8, 9})}) {
    Bytes payload;
    Must(codec->Encode(slice, payload));
    // Each gets memory of its own size, so that a sanitizer sees a read past it.
    const auto decode = [&](const Bytes& bytes) {
      return codec->Decode(Bytes(bytes), target.Slice(slice.range), slice.range.begin + 1);
    };
    for (auto end = payload.begin(); end != payload.end(); ++end) {
      ASSERT_EQ(decode({payload.begin(), end}).code(), Code::kDamaged);
    }
    payload.push_back(0);
    EXPECT_EQ(decode(payload).code(), Code::kDamaged);
    payload.pop_back();
    payload[1] ^= 1;
    EXPECT_TRUE(Fails(decode(payload), Code::kDamaged, "dtype"));
    payload[0] = 2;
    EXPECT_TRUE(Fails(decode(payload), Code::kIncompatible, "format 2"));
    payload[0] = 0;
    EXPECT_TRUE(Fails(decode(payload), Code::kDamaged, "format 0"));
  }
  EXPECT_TRUE(target.Untouched({0, 9}));
}

TEST_P(AnyCodec, AnAlteredPayloadWritesNothingOrOnlyItsOwnRows) {
  Random random(7);
  int refused = 0;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat8E5M2}) {
    const OwnedKv source = GaussianKv({dtype, {{1, 65, 3, {}}}}, 9);
    Bytes payload;
    Must(codec->Encode(source.Slice({3, 8}), payload));
    for (size_t place = 0; place < payload.size(); ++place) {
      Bytes altered = payload;
      altered[place] ^= random.Between<uint8_t>(1, UINT8_MAX);
      const OwnedKv target(source.geometry(), 9);
      const Status status = codec->Decode(altered, target.Slice({3, 8}), 8);
      ASSERT_TRUE(target.Untouched({2, 3}) && target.Untouched({8, 9}));
      if (status.ok()) continue;
      ++refused;
      ASSERT_EQ(status.code(), altered[0] > payload[0] ? Code::kIncompatible : Code::kDamaged);
      ASSERT_TRUE(target.Untouched({3, 8}));
    }
  }
  EXPECT_GE(refused, codec->id() == CodecId::kRaw ? 4 : 16);
}

TEST_P(AnyCodec, ItsPartsTileALargeModel) {
  const Geometry geometry = {DType::kBFloat16, std::vector<LayerGeometry>(31, {3, 64, 64, {}})};
  Coverage coverage(geometry.whole());
  const std::vector<Part> parts = codec->Parts(geometry);
  for (const Part& part : parts) EXPECT_TRUE(coverage.Add(part));
  EXPECT_TRUE(coverage.complete());
  EXPECT_EQ(parts.size(), 7);
}

using LosslessCodec = AnyCodec;

TEST_P(LosslessCodec, KeepsEveryBitPattern) {
  for (const DType dtype : kAllDTypes) {
    // The patterns come in order down each column, so that exact codes them, and in the top of a float32.
    const size_t size = ElementBytes(dtype);
    const uint32_t columns = size == 1 ? 64 : 256;
    OwnedKv source({dtype, {{1, columns, 0, {}}}}, kBlockTokens, Layout::kPaged);
    Random random(8);
    for (uint32_t token = 0; token < kBlockTokens; ++token) {
      Bytes row;
      for (uint32_t column = 0; column < columns; ++column) {
        if (size == 4) AppendField(row, random.Between<uint16_t>(0, UINT16_MAX));
        if (size > 1) row.push_back(static_cast<uint8_t>(token));
        row.push_back(static_cast<uint8_t>(size > 1 ? column : 4 * column + token % 4));
      }
      source.SetBits(token, row);
    }
    Bytes payload;
    Must(codec->Encode(source.Slice({0, kBlockTokens}), payload));
    const OwnedKv target(source.geometry(), kBlockTokens);
    Must(codec->Decode(payload, target.Slice({0, kBlockTokens}), kBlockTokens));
    const Bytes bits = source.Bits({0, kBlockTokens});
    EXPECT_EQ(target.Bits({0, kBlockTokens}), bits);
    EXPECT_EQ(payload.size() < bits.size(), codec->id() == CodecId::kExact);
  }
}

std::string CodecAndBackendName(const testing::TestParamInfo<CodecOnBackend>& info) {
  return Concat(std::get<0>(info.param), '_', std::get<1>(info.param)->name());
}

INSTANTIATE_TEST_SUITE_P(, AnyCodec,
                         testing::Combine(testing::Values("raw", "exact", "turbo"),
                                          testing::ValuesIn(AvailableBackends())),
                         CodecAndBackendName);
INSTANTIATE_TEST_SUITE_P(, LosslessCodec,
                         testing::Combine(testing::Values("raw", "exact"), testing::ValuesIn(AvailableBackends())),
                         CodecAndBackendName);

}  // namespace
}  // namespace kvtrie::test
