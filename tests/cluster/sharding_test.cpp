// Where blocks go, and how they move when nodes come and go.
#include "tests/support/cluster.h"

namespace kvtrie::test {
namespace {

using Sharding = Cluster;
using testing::Each;

TEST_F(Sharding, ALookupOf128000TokensAsksEachNodeOnce) {
  Start(3);
  ClientOptions options = OptionsVia(0);
  options.model.geometry.layers = {{1, 1, 1, {}}};
  const auto client = Must(Client::Connect(options));
  const std::vector<Token> tokens = ToyModel::Text(1, 128'000);
  Must(Put(*client, tokens, OwnedKv(options.model.geometry, 128'000)).reason);
  EXPECT_EQ(Total("segments"), 2 * 500);
  EXPECT_EQ(Stored(*client, Branch(tokens, 127'990, 128'000)), 127'984);
  EXPECT_TRUE(Eventually([this] { return Total("lookups_total") >= 3; }));
  EXPECT_THAT(Series("lookups_total"), Each(1));
}

TEST_F(Sharding, AFourthNodeTakesAQuarterAtTheRateAllowedWhileAllStaysReadable) {
  constexpr double kRate = 1 * kMiB;
  Start(3, {"--move-rate", "1MiB"});
  const auto client = Via(0);
  Store(*client, 800, 16);
  const double stored = Total("received_bytes_total");

  const Clock::time_point began = Clock::now();
  Launch(3);
  const auto all_hit_meanwhile = [&] {
    ExpectAllHit(*client);
    return SeriesOf(3, "segments") > 0 && Total("segments") == 1600;
  };
  EXPECT_TRUE(Eventually(all_hit_meanwhile));
  AwaitSettled();
  RecordProperty("moved_share", std::to_string(Total("moved_bytes_total") / stored));
  EXPECT_NEAR(Total("moved_bytes_total") / stored, 0.25, 0.03);
  EXPECT_EQ(Total("moved_bytes_total"), SeriesOf(3, "received_bytes_total"));
  EXPECT_THAT(Series("moved_bytes_total"),
              Each(testing::Le(kRate * std::chrono::duration<double>(Clock::now() - began).count())));
  ExpectAllHit(*Via(3));
}

TEST_F(Sharding, ADrainedNodeLeavesWithoutCostingAHitEvenWithOneReplica) {
  Start(3, {"--replicas", "1"});
  Store(*Via(0), 20, 600);
  const auto lossy = Must(Client::Connect(OptionsVia(0, Quality::kHigh)));
  Put(*lossy, prompts[0].tokens);
  const Traffic traffic(OptionsVia(0), prompts);
  v1::DrainRequest drain;
  drain.set_draining(true);
  for (const size_t index : {1U, 2U}) {
    Tell<v1::DrainResponse>(index, drain);
    EXPECT_TRUE(Eventually([&] { return SeriesOf(index, "segments") == 0; }));
    Stop(index, SIGTERM);
    traffic.AwaitCalls(40);
  }
  EXPECT_EQ(traffic.tally().short_reads, 0);
  ClientOptions reader = OptionsVia(0, Quality::kHigh);
  reader.profile.clear();
  ExpectHit(*Must(Client::Connect(reader)), prompts[0].tokens, 600);
}

TEST_F(Sharding, ADrainTakesPinsAlongAndEndsThoughSomeFindNoRoom) {
  disk = "8MiB";
  Start(2, {"--replicas", "1"});
  const auto client = Via(0);
  for (bool full = false; !full;) {
    Store(*client, 1, 64);
    full = !Must(client->Pin({{prompts.back().tokens}}, Soon()).get()[0]).reason.ok();
  }
  // Both may be full, and the one that stays must have room for some.
  for (size_t index = 0; index < 3; ++index)
    Must(Must(client->Unpin({{prompts[index].tokens}}, Soon()).get()[0]).reason);
  const double pinned = Total("pinned_bytes");
  const double kept_before = SeriesOf(0, "pinned_bytes");
  v1::DrainRequest drain;
  drain.set_draining(true);
  const size_t leaving = kept_before > pinned / 2 ? 0 : 1;
  Tell<v1::DrainResponse>(leaving, drain);
  EXPECT_TRUE(Eventually([&] { return SeriesOf(leaving, "segments") == 0; }));
  EXPECT_THAT(Total("pinned_bytes"),
              testing::AllOf(testing::Gt(std::min(kept_before, pinned - kept_before)), testing::Lt(pinned)));
  ExpectAllHit(*client);
}

TEST_F(Sharding, ShortPromptsBehindOneChatTemplateAreSpreadEvenly) {
  Start(3);
  const auto client = Via(0);
  const std::vector<Token> chat_template = ToyModel::Text(0, 40);
  const auto chat = [&](uint32_t seed) { return Branch(chat_template, 40, 60 + seed % 100, seed); };
  for (uint32_t seed = 1; seed <= 1000; ++seed) Must(Put(*client, chat(seed)).reason);
  const std::vector<double> bytes = Series("received_bytes_total");
  RecordProperty("most_over_least", std::to_string(std::ranges::max(bytes) / std::ranges::min(bytes)));
  EXPECT_LT(std::ranges::max(bytes), 1.2 * std::ranges::min(bytes));

  // From before the split and after it, for a reader that has not met it.
  const auto reader = Via(1);
  for (uint32_t seed = 1; seed <= 1000; seed += 31) ExpectHit(*reader, chat(seed), 60 + seed % 100);
  for (const uint32_t seed : {5U, 905U}) {
    const std::vector<Token> next_turn = Branch(chat(seed), 65, 300);
    ExpectHit(*reader, next_turn, 65);
    Must(Put(*client, next_turn).reason);
    ExpectHit(*reader, next_turn, 300);
  }
}

TEST_F(Sharding, TheReadsOfAHotBlockAreSpreadOverItsReplicas) {
  Start(3, {"--replicas", "3"});
  const auto client = Via(0);
  Store(*client, 1, 32);
  // A node that was late once is spared for a while.
  EXPECT_TRUE(Eventually([&] {
    for (int read = 0; read < 300; ++read) ExpectAllHit(*client);
    return std::ranges::min(Series("sent_bytes_total")) > Total("sent_bytes_total") / 8;
  }));
}

TEST_F(Sharding, AHandOffOverThreeNodesReachesAWaitingReaderThatFetchesTheProfile) {
  Start(3);
  const std::vector<Token> tokens = ToyModel::Text(1, 2000);
  const OwnedKv kv = model.Prefill(tokens);
  ClientOptions options = OptionsVia(0, Quality::kHigh);
  const auto writer = Must(Client::Connect(options));
  options.profile.clear();
  const auto reader = Must(Client::Connect(options));

  const auto hand_off = writer->BeginHandOff({{tokens}, kv.view()}, Soon());
  ASSERT_TRUE(Must(hand_off->AwaitAnnouncement()));
  const OwnedKv loaded(model.geometry(), 2000);
  Client::Batch read = reader->Get({{{tokens}, loaded.view()}}, Soon(), HandOffs::kAwait);
  for (const uint32_t layer : {0U, 1U}) Must(hand_off->LayerReady(layer));
  EXPECT_TRUE(Eventually([this] { return Total("sent_bytes_total") > 0; }));
  Stop(1, SIGKILL);
  hand_off->AllReady();
  EXPECT_EQ(Must(read.get()[0]).tokens, 2000);
  EXPECT_LT(LargestError(loaded, kv, {0, 2000}), ToyModel::Tolerance(Quality::kHigh));
  EXPECT_EQ(Must(hand_off->Wait()).tokens, 2000);
}

TEST_F(Sharding, ADroppedModelStaysAwayWhenAReplicaThatWasOfflineReturns) {
  Start(2);
  ClientOptions other = OptionsVia(0);
  other.model_name = other.model.weights = "other";
  const auto client = Via(0);
  Store(*client, 1, 600);
  Put(*Must(Client::Connect(other)), prompts[0].tokens);
  Stop(1, SIGTERM);
  v1::DropRequest drop;
  drop.mutable_tombstone()->set_model("toy-model");
  EXPECT_EQ(Tell<v1::DropResponse>(0, drop).entries(), 3);

  Launch(1);
  EXPECT_EQ(Stored(*Via(1), prompts[0].tokens), 0);
  AwaitSettled();
  EXPECT_THAT(Series("segments"), Each(3));
  ExpectHit(*Must(Client::Connect(other)), prompts[0].tokens, 600);
  Put(*client, prompts[0].tokens);
  ExpectAllHit(*client);
}

}  // namespace
}  // namespace kvtrie::test
