#include "kernels/codecs/exact/exact.h"

#include "kernels/backends/scalar/scalar_backend.h"
#include "kernels/codecs/raw/raw.h"
#include "tests/kernels/each_backend.h"
#include "tests/support/checks.h"
#include "tests/support/owned_kv.h"
#include "tests/support/random.h"

namespace kvtrie::test {
namespace {

class ExactPayload : public EachBackend {
 protected:
  // Checks the payload against the scalar back end's and against raw's size, and that it restores the KV.
  static Bytes Checked(const OwnedKv& source) {
    const TokenRange range = {0, source.view().tokens};
    Bytes payload;
    Bytes reference;
    Bytes raw;
    Must(ExactCodec(backend()).Encode(source.Slice(range), payload));
    Must(ExactCodec(ScalarBackend()).Encode(source.Slice(range), reference));
    Must(RawCodec().Encode(source.Slice(range), raw));
    EXPECT_EQ(payload, reference);
    EXPECT_LE(payload.size(), raw.size());
    const OwnedKv target(source.geometry(), range.end, Layout::kPaged);
    Must(ExactCodec(backend()).Decode(payload, target.Slice(range), range.end));
    EXPECT_EQ(target.Bits(range), source.Bits(range));
    return payload;
  }

  // Fills one in `period` of the bytes of the first `bytes` of each row with noise.
  static void Spoil(OwnedKv& kv, size_t bytes, int period) {
    Random random(9);
    for (uint32_t token = 0; token < kv.view().tokens; ++token) {
      Bytes row = kv.Bits({token, token + 1});
      for (uint8_t& byte : std::span(row).first(std::min(bytes, row.size()))) {
        if (random.Between(1, period) == 1) byte = random.Between<uint8_t>(0, UINT8_MAX);
      }
      kv.SetBits(token, row);
    }
  }
};

TEST_P(ExactPayload, IsTheSameOnEveryBackEndAndNeverLongerThanRaw) {
  for (const DType dtype : kAllDTypes) {
    for (const uint32_t tokens : {1U, 3U, 31U, 33U}) {
      OwnedKv kv = GaussianKv({dtype, {{1, 97, 1, {}}, {1, 64, 31, {}}}}, tokens, kAllLayouts.at(tokens % 3));
      Checked(kv);
      Spoil(kv, SIZE_MAX, 10);
      Checked(kv);
      Spoil(kv, SIZE_MAX, 1);
      Checked(kv);
    }
  }
}

TEST_P(ExactPayload, StoresAHeadOfNoiseAndStillCodesTheOthers) {
  OwnedKv kv = GaussianKv({DType::kBFloat16, {{1, 64, 64, {}}}}, 40);
  Spoil(kv, 128, 1);
  const Bytes payload = Checked(kv);
  FieldReader sizes(ByteSpan(payload).subspan(2));
  EXPECT_EQ(sizes.Read<uint32_t>(), 40 * 128);
  EXPECT_LT(sizes.Read<uint32_t>(), 40 * 90);
}

TEST_P(ExactPayload, ShrinksChannelsOfAnyScaleByNearlyAThirdDespiteZeros) {
  OwnedKv kv = GaussianKv({DType::kBFloat16, {{1, 64, 0, {}}}}, kBlockTokens);
  for (uint32_t token = 0; token < kBlockTokens; ++token) {
    std::vector<float> row = kv.Row(token);
    for (size_t column = 0; column < row.size(); ++column) {
      row[column] *= column == token ? 0 : std::exp2(0.37F * static_cast<float>(column));
    }
    kv.SetRow(token, row);
  }
  EXPECT_GT(2.0 * 64 * kBlockTokens / static_cast<double>(Checked(kv).size()), 1.48);
}

TEST_P(ExactPayload, IsLaidOutAsDocumented) {
  OwnedKv kv({DType::kBFloat16, {{1, 16, 0, {}}}}, 1);
  std::vector<float> row(16, 1);
  row[1] = -3;
  row[9] = 0.125F;
  kv.SetRow(0, row);
  Bytes expected = {1, 0x80, 23, 0, 0, 0, 0, 0x81};
  expected.resize(6 + 16);
  AppendBytes(expected, Bytes{127, 0xFD, 0xFF, 0, 0x02, 0, 1});
  EXPECT_EQ(Checked(kv), expected);
}

INSTANTIATE_TEST_SUITE_P(, ExactPayload, testing::ValuesIn(AvailableBackends()), BackendName);

}  // namespace
}  // namespace kvtrie::test
