#include <fstream>
#include <functional>
#include <nlohmann/json.hpp>
#include <set>

#include "common/keys/key_chain.h"
#include "common/keys/root.h"
#include "common/keys/sha256.h"
#include "tests/support/checks.h"
#include "tests/support/random.h"
#include "tests/support/toy_model.h"

namespace kvtrie::test {
namespace {

ModelIdentity Identity() { return {"weights", "settings", "", AwkwardGeometry(DType::kBFloat16)}; }

// The vectors were computed from docs/formats.md, not by this code. tests/python checks the same ones.
TEST(Keys, EqualTheCheckedInVectors) {
  const nlohmann::json vectors = nlohmann::json::parse(std::ifstream(KVTRIE_TESTS_DIR "/common/key_vectors.json"));
  ASSERT_EQ(vectors.size(), 2);
  for (const nlohmann::json& vector : vectors) {
    ModelIdentity model = {vector["weights"],
                           vector["settings"],
                           vector["adapter"],
                           {Must(ParseDType(vector["dtype"].get<std::string>())), {}}};
    for (const nlohmann::json& layer : vector["layers"]) {
      const RopePairing pairing =
          layer["neighbours"].get<bool>() ? RopePairing::kNeighbours : RopePairing::kSplitHalves;
      model.geometry.layers.push_back({layer["heads"],
                                       layer["key_dim"],
                                       layer["value_dim"],
                                       {layer["frequencies"], pairing, layer["gain"]},
                                       layer["window"]});
    }
    const Digest root =
        RootOf(model, Must(ParseQuality(vector["quality"].get<std::string>())), vector["salt"].get<std::string>());
    const KeyChain keys = Must(KeyChain::Make(root, vector["tokens"]));
    std::vector<std::string> links;
    for (const Link& link : keys.Links({0, keys.size()})) links.push_back(Hex(link));
    EXPECT_EQ(links, vector["links"].get<std::vector<std::string>>());
  }
}

TEST(Keys, EachLinkIsOpenSslsDigestWhereverMediaLie) {
  Random random(1);
  for (int round = 0; round < 200; ++round) {
    const std::vector<Token> tokens = random.Many<Token>(random.Between<size_t>(0, 400), 0, UINT32_MAX);
    std::vector<Media> media;
    for (auto begin = random.Between<uint32_t>(0, 500); begin < tokens.size();
         begin = media.back().range.end + random.Between<uint32_t>(0, 100))
      media.push_back({{begin, begin + random.Between<uint32_t>(1, 40)}, {static_cast<uint8_t>(begin)}});
    const KeyChain keys = Must(KeyChain::Make({static_cast<uint8_t>(round)}, tokens, media));
    for (uint32_t begin = 0; begin + kLinkTokens <= tokens.size(); begin += kLinkTokens) {
      Sha256 hash;
      hash.Add(keys.At(begin)).Add(Bytes{kLinkTokens}).Add(BytesOf(std::span(tokens).subspan(begin, kLinkTokens)));
      for (const Media& item : media) {
        if (item.range.begin < begin + kLinkTokens && begin < item.range.end)
          hash.Add(BytesOf(std::span(&item.range, 1))).Add(item.digest);
      }
      ASSERT_EQ(Hex(keys.At(begin + kLinkTokens)), Hex(hash.Finish()).substr(0, 2 * sizeof(Link)));
    }
  }
}

TEST(Keys, EveryFieldOfTheModelChangesTheRoot) {
  const std::vector<std::function<void(ModelIdentity&)>> changes = {
      [](ModelIdentity& /*model*/) {},
      [](ModelIdentity& model) { model.weights.push_back('2'); },
      [](ModelIdentity& model) { model.settings += " fp8 scale 0.5"; },
      [](ModelIdentity& model) { model.adapter = "adapter"; },
      [](ModelIdentity& model) { model.geometry.dtype = DType::kFloat16; },
      [](ModelIdentity& model) { model.geometry.layers.pop_back(); },
      [](ModelIdentity& model) { model.geometry.layers[3].window = 128; },
      [](ModelIdentity& model) { model.geometry.recurrent = true; },
      [](ModelIdentity& model) { model.geometry.layers[2] = {1, 21, 15, {}}; },
      [](ModelIdentity& model) { model.geometry.layers[2] = {3, 5, 7, {}}; },
      [](ModelIdentity& model) { model.geometry.layers[3].rope.frequencies[16] *= 1.000001F; },
      [](ModelIdentity& model) { model.geometry.layers[3].rope.frequencies.pop_back(); },
      [](ModelIdentity& model) { model.geometry.layers[0].rope.pairing = RopePairing::kNeighbours; },
      [](ModelIdentity& model) { model.geometry.layers[0].rope.gain = 1.1F; },
  };
  std::set<Digest> roots;
  for (const auto& change : changes) {
    ModelIdentity model = Identity();
    change(model);
    for (const Quality quality : {Quality::kExact, Quality::kHigh, Quality::kMedium, Quality::kLow})
      roots.insert(RootOf(model, quality, ""));
  }
  EXPECT_EQ(roots.size(), 4 * changes.size());
}

TEST(Keys, ScalesChangeTheRootAndWhatIsSaidOfTheDtype) {
  std::set<Digest> roots;
  std::set<std::string> lines;
  for (const auto& [keys, values] : {std::pair(1.0F, 1.0F), {0.5F, 1.0F}, {1.0F, 0.5F}, {0.5F, 0.5F}}) {
    ModelIdentity model = {.geometry = AwkwardGeometry(DType::kFloat8E4M3)};
    model.geometry.layers[2].key_scale = keys;
    model.geometry.layers[2].value_scale = values;
    roots.insert(RootOf(model, Quality::kHigh, ""));
    EXPECT_THAT(*lines.insert(DescribeRoot(model, Quality::kHigh)).first,
                testing::HasSubstr(keys * values == 1 ? "dtype=float8_e4m3fn " : "dtype=float8_e4m3fn/scales-"));
  }
  EXPECT_EQ(roots.size(), 4);
  EXPECT_EQ(lines.size(), 4);
}

TEST(Keys, TextCannotMoveFromOneFieldToAnother) {
  const auto root = [](const char* adapter, const char* salt) {
    ModelIdentity model = Identity();
    model.adapter = adapter;
    return RootOf(model, Quality::kExact, salt);
  };
  EXPECT_EQ(
      std::set({root("x", ""), root("", "x"), root("ab", "c"), root("a", "bc"), root("abc", ""), root("", "")}).size(),
      6);
}

TEST(Keys, EveryPrefixHasItsOwnKeyWhateverFollowsIt) {
  const KeyChain zeros = Must(KeyChain::Make({}, std::vector<Token>(300)));
  std::vector<Token> other(300);
  other[100] = 1;
  const KeyChain branch = Must(KeyChain::Make({}, other));
  std::set<Link> distinct;
  for (uint32_t length = 0; length <= 300; ++length) {
    distinct.insert(zeros.At(length));
    EXPECT_EQ(zeros.At(length) == branch.At(length), length <= 100) << length;
  }
  EXPECT_EQ(distinct.size(), 301);
}

TEST(Keys, AHundredThousandImagesAllDifferFromTheImageOn) {
  constexpr uint32_t kImages = 100'000;
  const Link text = Must(KeyChain::Make({}, std::vector<Token>(16))).At(16);
  std::vector<Link> ends;
  for (uint32_t number = 0; number < kImages; ++number) {
    Media image = {{20, 30}};
    std::memcpy(&image.digest.at(number % 8 * sizeof(number)), &number, sizeof(number));
    const KeyChain keys = Must(KeyChain::Make({}, std::vector<Token>(32), {image}));
    ASSERT_EQ(keys.At(16), text);
    ends.push_back(keys.At(32));
  }
  std::ranges::sort(ends);
  EXPECT_EQ(std::ranges::adjacent_find(ends), ends.end());
}

TEST(Keys, AnImageChangesThemFromItsFirstTokenOn) {
  const auto with_image = [](uint8_t digest) {
    return Must(KeyChain::Make({}, std::vector<Token>(100), {{{40, 70}, {digest}}}));
  };
  const KeyChain one = with_image(2);
  const KeyChain other = with_image(3);
  for (uint32_t length = 0; length <= 100; ++length)
    EXPECT_EQ(one.At(length) == other.At(length), length <= 40) << length;
  EXPECT_FALSE(one.MediaIn({69, 80}).empty());
  EXPECT_TRUE(one.MediaIn({70, 80}).empty());
  EXPECT_TRUE(Fails(KeyChain::Make({}, {1, 2, 3}, {{{1, 3}}, {{2, 3}}}), Code::kInvalidArgument, "overlaps"));
}

TEST(Keys, APromptPastTheLimitIsRefused) {
  EXPECT_TRUE(
      Fails(KeyChain::Make({}, std::vector<Token>(kMaxPromptTokens + 1)), Code::kInvalidArgument, "limit of 4000000"));
}

}  // namespace
}  // namespace kvtrie::test
