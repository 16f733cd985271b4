#include <cmath>
#include <numeric>

#include "kernels/codecs/tokens/distribution.h"
#include "kernels/codecs/tokens/payload.h"
#include "kernels/codecs/tokens/replay.h"
#include "tests/support/checks.h"
#include "tests/support/owned_kv.h"
#include "tests/support/random.h"

namespace kvtrie::test {
namespace {

// Tokens that are drawn from made-up distributions.
struct DrawnText {
  std::vector<std::vector<float>> logits;
  std::vector<Token> ids;
  std::vector<tokens::Odds> odds;
  double bits = 0;

  DrawnText(uint32_t count, uint32_t vocabulary, float spread, uint32_t seed) {
    Random random(seed);
    for (uint32_t index = 0; index < count; ++index) {
      std::vector<float>& row = logits.emplace_back(vocabulary);
      std::ranges::generate(row, [&] { return random.Normal(spread); });
      std::vector<double> masses(vocabulary);
      std::ranges::transform(row, masses.begin(), [](double logit) { return std::exp(logit); });
      ids.push_back(std::discrete_distribution<Token>(masses.begin(), masses.end())(random.engine()));
      odds.push_back(tokens::Distribution(row).OddsOf(ids.back()));
      bits -= std::log2(masses[ids.back()] / std::accumulate(masses.begin(), masses.end(), 0.0));
    }
  }

  [[nodiscard]] Bytes Coded() const { return tokens::CodeUnderModel(ids, odds).value_or(Bytes()); }

  // Each logit is off by `noise`, one way or the other.
  [[nodiscard]] std::vector<Token> Decoded(ByteSpan payload, float noise) const {
    Random random(1);
    tokens::ModelledReader reader = Must(tokens::ModelledReader::Open(payload));
    std::vector<Token> decoded;
    for (std::vector<float> row : logits) {
      for (float& logit : row) logit += random.Between(0, 1) == 0 ? noise : -noise;
      const tokens::Distribution next(row);
      decoded.push_back(reader.Next([&next](uint32_t depth, Token above) { return next.LogOdds(depth, above); }));
    }
    return decoded;
  }

  [[nodiscard]] KvView View() {
    return {DType::kFloat32, static_cast<uint32_t>(odds.size()), {{.keys = {odds.data(), tokens::kIdBits}}}};
  }
};

TEST(TokensCodec, TheCoderRestoresAnyBitsWithinAByteOfTheirInformation) {
  Random random(0);
  constexpr uint32_t kCertain = 1U << tokens::kChanceBits;
  for (size_t count = 0; count < 400; ++count) {
    std::vector<uint32_t> chances = random.Many<uint32_t>(count, 1, kCertain - 1);
    if (count % 4 == 0) std::ranges::fill(chances, count % 8 == 0 ? 1 : kCertain - 1);
    const std::vector<int> bits = random.Many(count, count % 3 == 1 ? 1 : 0, count % 3 == 2 ? 0 : 1);
    tokens::ArithmeticEncoder encoder;
    double information = 0;
    for (size_t index = 0; index < count; ++index) {
      encoder.Put(bits[index] == 1, chances[index]);
      information += tokens::kChanceBits - std::log2(bits[index] == 1 ? chances[index] : kCertain - chances[index]);
    }
    const Bytes stream = std::move(encoder).Finish();
    EXPECT_LE(8.0 * static_cast<double>(stream.size()), information + 8.01);
    tokens::ArithmeticDecoder decoder(stream);
    for (size_t index = 0; index < count; ++index) ASSERT_EQ(decoder.Take(chances[index]), bits[index] == 1) << count;
  }
}

TEST(TokensCodec, ComesNearTheEntropyAndSurvivesNoiseUpToItsTolerance) {
  double bits = 0;
  double sent = 0;
  for (uint32_t seed = 0; seed < 6; ++seed) {
    const DrawnText text(kBlockTokens, 700 + seed, 4, seed);
    const Bytes payload = text.Coded();
    bits += text.bits;
    sent += 8.0 * static_cast<double>(payload.size() - sizeof(tokens::kPayloadVersion));
    EXPECT_EQ(text.Decoded(payload, static_cast<float>(0.49 * tokens::kTolerance)), text.ids);
    EXPECT_NE(text.Decoded(payload, 0.1F), text.ids);
  }
  EXPECT_NEAR(sent / bits, 1.01, 0.02);
}

TEST(TokensCodec, CodesTokensThatTheModelRulesOut) {
  DrawnText text(40, 300, 8, 0);
  text.logits[7][text.ids[7]] = -std::numeric_limits<float>::infinity();
  text.logits[9][text.ids[9]] = -1e30F;
  text.logits[11][text.ids[11]] = 1e30F;
  for (const size_t index : {7U, 9U, 11U})
    text.odds[index] = tokens::Distribution(text.logits[index]).OddsOf(text.ids[index]);
  EXPECT_EQ(text.Decoded(text.Coded(), 0), text.ids);
}

TEST(TokensCodec, LeavesToPackingWhatTheModelCannotShorten) {
  DrawnText text(64, 256, 8, 0);
  ASSERT_FALSE(text.Coded().empty());
  for (const float bad : {std::numeric_limits<float>::quiet_NaN(), std::numeric_limits<float>::infinity()}) {
    text.logits[5][200] = bad;
    text.odds[5] = tokens::Distribution(text.logits[5]).OddsOf(text.ids[5]);
    EXPECT_TRUE(text.Coded().empty());
  }
  text = DrawnText(64, 256, 8, 0);
  std::ranges::reverse(text.ids);
  for (size_t index = 0; index < 64; ++index)
    text.odds[index] = tokens::Distribution(text.logits[index]).OddsOf(text.ids[index]);
  EXPECT_TRUE(text.Coded().empty());
}

TEST(TokensCodec, PacksIdsOfEveryWidth) {
  Random random(0);
  for (int width = 0; width <= 32; ++width) {
    const auto largest = static_cast<Token>((uint64_t{1} << width) - 1);
    std::vector<Token> ids = random.Many<Token>(63, 0, largest);
    ids.push_back(largest);
    Bytes payload = tokens::Pack(ids);
    EXPECT_EQ(payload.size(), static_cast<size_t>(6 + 8 * width));
    EXPECT_EQ(Must(tokens::Unpack(payload, 64)), ids);
    payload.pop_back();
    EXPECT_TRUE(Fails(tokens::Unpack(payload, 64), Code::kDamaged, "64 in number"));
  }
  EXPECT_TRUE(Fails(tokens::Unpack(Bytes{1, 33, 0, 0, 0, 0}, 1), Code::kDamaged, "too wide"));
}

TEST(TokensCodec, DecodeChecksTheTokensUpToWhereItStops) {
  for (const auto& [id, code] :
       {std::pair{CodecId::kTokens, Code::kIncompatible}, {CodecId::kTokenIds, Code::kDamaged}}) {
    DrawnText text(100, 300, 6, 0);
    const KvView view = text.View();
    const KvSlice slice = {&OddsGeometry(), &view, OddsGeometry().whole(), {21, 100}, text.ids};
    const ReplayCodec codec(id);
    Bytes payload;
    Must(codec.Encode(slice, payload));
    Must(codec.Decode(payload, slice, 100));
    text.ids[48] ^= 1;
    Must(codec.Decode(payload, slice, 48));
    EXPECT_EQ(codec.Decode(payload, slice, 64).code(), code);
    EXPECT_EQ(codec.Decode(ByteSpan(payload).first(2), slice, 48).code(), Code::kDamaged);
    ++payload[0];
    EXPECT_TRUE(Fails(codec.Decode(payload, slice, 48), Code::kIncompatible, "format 2"));

    const OwnedKv kv = GaussianKv(AwkwardGeometry(DType::kFloat32), 8);
    EXPECT_TRUE(Fails(codec.Decode(payload, kv.Slice({0, 8}), 8), Code::kInvalidArgument, "hold no KV"));
  }
}

}  // namespace
}  // namespace kvtrie::test
