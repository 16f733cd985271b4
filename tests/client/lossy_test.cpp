// The client against a real node, at the lossy qualities.
#include <fstream>

#include "kernels/format/predictive.h"
#include "tests/support/random.h"
#include "tests/support/rig.h"

namespace kvtrie::test {
namespace {

constexpr const char* kFallbacks = "kvtrie_client_fallback_frames_total";

using Lossy = Rig;

// The KV of a conversation that was loaded and then carried on.
OwnedKv CarriedOn(const ToyModel& model, const std::vector<Token>& tokens, const Loaded& hit) {
  OwnedKv kv = model.Prefill(tokens);
  for (uint32_t token = 0; token < hit.tokens; ++token) kv.SetBits(token, hit.kv.Bits({token, token + 1}));
  return kv;
}

TEST_F(Lossy, AReaderWithNoProfileGetsEachQualityWholeOrCutShort) {
  const std::vector<Token> tokens = ToyModel::Text(1, 600);
  uint64_t finer = Put(*ConnectRaw(), tokens).bytes / 4;
  for (const Quality quality : kLossyQualities) {
    const auto reader = ConnectReader(quality);
    ExpectHit(*reader, tokens, 0);
    const Outcome sent = Put(*Connect(quality), tokens);
    EXPECT_LT(sent.bytes, finer);
    finer = sent.bytes;
    const Loaded hit = Get(*reader, tokens);
    EXPECT_EQ(hit.bytes, sent.bytes);
    EXPECT_EQ(hit.provenance.quality, quality);
    ExpectHit(*reader, tokens, 600);
    ExpectHit(*reader, Branch(tokens, 310, 600), 304);
  }
}

TEST_F(Lossy, KvFromALossyHitCannotBeStoredAsBetter) {
  const std::vector<Token> tokens = ToyModel::Text(1, 40);
  Put(*Connect(Quality::kMedium), tokens);
  const Loaded hit = Get(*ConnectReader(Quality::kMedium), tokens);
  for (const Quality better : {Quality::kExact, Quality::kHigh}) {
    const auto client = Connect(better);
    EXPECT_TRUE(Fails(client->Put({{{tokens}, hit.kv.view(), hit.provenance}}, Soon()).get()[0], Code::kInvalidArgument,
                      "lossy quality medium"));
    ExpectHit(*client, tokens, 0);
  }
  EXPECT_EQ(Put(*Connect(Quality::kLow), tokens, hit.kv, hit.provenance).tokens, 40);
}

TEST_F(Lossy, AConversationDoesNotDriftOverFiftyTurns) {
  const std::vector<Token> conversation = ToyModel::Text(1, 2000);
  const auto client = Connect(Quality::kLow);
  Random random(1);
  Bytes before;
  uint32_t length = 0;
  for (int turn = 0; turn < 50; ++turn) {
    const uint32_t stored = length;
    length += random.Between(1U, turn % 2 == 0 ? 3U : 40U);
    const std::vector<Token> tokens = Branch(conversation, length, length);
    const Loaded hit = Get(*client, tokens);
    ASSERT_EQ(hit.tokens, stored);
    const Bytes now = hit.kv.Bits({0, stored});
    ASSERT_TRUE(std::equal(before.begin(), before.end(), now.begin())) << "turn " << turn;
    before = now;
    Put(*client, tokens, CarriedOn(model, tokens, hit), hit.provenance);
  }
  ExpectHit(*client, Branch(conversation, length, length), length);
  EXPECT_EQ(CounterValue(*client, kFallbacks), 0);
}

TEST_F(Lossy, DecodedTokensThatTheNodeHasLostAreStoredAgainWithNoMoreError) {
  const std::vector<Token> tokens = ToyModel::Text(1, 400);
  const auto client = Connect(Quality::kLow);
  Put(*client, Branch(tokens, 300, 300));
  const Loaded hit = Get(*client, tokens);
  settings.data_dirs.clear();
  StartNode();

  Put(*client, tokens, CarriedOn(model, tokens, hit), hit.provenance);
  EXPECT_TRUE(Get(*client, tokens).kv.Bits({0, 300}) == hit.kv.Bits({0, 300}));
  ExpectHit(*client, tokens, 400);
  EXPECT_EQ(CounterValue(*client, kFallbacks), 0);
}

TEST_F(Lossy, AGroupWithValuesThatAreNotFiniteIsStoredExactly) {
  const std::vector<Token> tokens = ToyModel::Text(1, 300);
  OwnedKv kv = model.Prefill(tokens);
  std::vector<float> row = kv.Row(270);
  row[3] = INFINITY;
  kv.SetRow(270, row);
  const auto client = Connect(Quality::kHigh);
  Put(*client, tokens, kv);
  const Loaded hit = Get(*client, tokens);
  ASSERT_EQ(hit.tokens, 300);
  EXPECT_TRUE(std::equal(row.begin(), row.begin() + 256, hit.kv.Row(270).begin()));
  EXPECT_EQ(CounterValue(*client, kFallbacks), 1);
}

TEST_F(Lossy, AnImageIsCodedWithoutTheIdsOfItsPlaceholders) {
  Prompt prompt = {ToyModel::Text(1, 400), "", {{{260, 380}, {7}}}};
  const OwnedKv kv = model.Prefill(prompt.tokens);
  const auto client = Connect(Quality::kHigh);
  const uint64_t as_text = Put(*client, prompt.tokens).bytes;
  std::fill(&prompt.tokens[260], &prompt.tokens[380], 3);
  prompt.salt = "image";
  EXPECT_LT(Must(client->Put({{prompt, kv.view()}}, Soon()).get()[0]).bytes, as_text * 104 / 100);
  const OwnedKv back(model.geometry(), 400);
  EXPECT_EQ(Must(client->Get({{prompt, back.view()}}, Soon()).get()[0]).tokens, 400);
  EXPECT_LT(LargestError(back, kv, {0, 400}), ToyModel::Tolerance(Quality::kHigh));
  EXPECT_EQ(CounterValue(*client, kFallbacks), 0);
}

TEST_F(Lossy, FramesThatTheGuardRefinesAreCounted) {
  model.Fill("high.group2.allowed_error", predictive::kLevels, 3.0F);
  std::ofstream(Options(Quality::kHigh).profile) << AsText(SafetensorsOf(model.tensors(), ToyModel::kCheckpoint));
  const std::vector<Token> tokens = ToyModel::Text(1, 400);
  const auto client = Connect(Quality::kHigh);
  Put(*client, tokens);
  ExpectHit(*client, tokens, 400);
  EXPECT_EQ(CounterValue(*client, "kvtrie_client_refined_frames_total"), 2);
  EXPECT_EQ(CounterValue(*client, kFallbacks), 0);
}

TEST_F(Lossy, AWriterWithNoProfileStoresExactly) {
  ClientOptions options = Options(Quality::kHigh);
  options.profile.clear();
  for (const bool raw : {false, true}) {
    const std::vector<Token> tokens = ToyModel::Text(raw ? 1 : 2, 40);
    if (raw) options.codec = CodecId::kRaw;
    const auto writer = Must(Client::Connect(options));
    Put(*writer, tokens);
    EXPECT_EQ(CounterValue(*writer, "kvtrie_client_puts_without_profile_total"), raw ? 0 : 1);
    EXPECT_TRUE(Get(*ConnectReader(Quality::kHigh), tokens).kv.Bits({0, 40}) == model.Prefill(tokens).Bits({0, 40}));
  }
}

TEST_F(Lossy, AHitLeavesTheLastTokensOfItsPromptToTheEngine) {
  const std::vector<Token> tokens = ToyModel::Text(1, 600);
  const auto reader_of = [&](Quality quality) {
    ClientOptions options = Options(quality);
    options.leave_last_tokens = ClientOptions().leave_last_tokens;
    auto client = Must(Client::Connect(options));
    Put(*client, tokens);
    return client;
  };
  ExpectHit(*reader_of(Quality::kExact), tokens, 600);
  const auto reader = reader_of(Quality::kHigh);
  EXPECT_EQ(Stored(*reader, tokens), 600);
  const Loaded hit = Get(*reader, tokens);
  EXPECT_EQ(hit.tokens, 544);
  EXPECT_TRUE(hit.reason.ok());
  EXPECT_TRUE(hit.kv.Untouched({544, 600}));
  EXPECT_EQ(Get(*reader, Branch(tokens, 512, 512)).tokens, 448);
  EXPECT_EQ(Get(*reader, Branch(tokens, 512, 540)).tokens, 480);
  EXPECT_EQ(Get(*reader, Branch(tokens, 512, 576)).tokens, 512);
  EXPECT_EQ(Get(*reader, Branch(tokens, 64, 64)).tokens, 0);
}

}  // namespace
}  // namespace kvtrie::test
