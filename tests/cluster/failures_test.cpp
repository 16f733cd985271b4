// Nodes that die, freeze and return.
#include "client/lookup/lookup.h"
#include "tests/support/cluster.h"
#include "tests/support/etcd.h"

namespace kvtrie::test {
namespace {

using Failures = Cluster;

TEST_F(Failures, KillingAnyOneOfThreeLosesNoHit) {
  Start(3);
  const auto client = Via(0);
  Store(*client, 10, 700);
  for (size_t victim = 0; victim < 3; ++victim) {
    Stop(victim, SIGKILL);
    ExpectAllHit(*client);
    ExpectAllHit(*Via((victim + 1) % 3));
    std::filesystem::remove_all(folder.path() / Concat("node-", victim));
    Launch(victim);
    EXPECT_TRUE(Eventually([this] { return Total("segments") == 2 * 30; }));
    AwaitSettled();
  }
}

class FailuresMidway : public Cluster, public testing::WithParamInterface<std::string> {
 protected:
  static TransportChoice Choice() { return Must(ParseTransport(GetParam())); }
};

INSTANTIATE_TEST_SUITE_P(, FailuresMidway, testing::Values("auto", "tcp", "ucx", "grpc"),
                         [](const auto& instance) { return instance.param; });

TEST_P(FailuresMidway, AGetThatTimesOutWritesNothingAfterItReturns) {
  constexpr uint32_t kTokens = 80'000;
  Start(1, {"--replicas", "1"});
  Store(*Via(0), 1, kTokens);
  std::once_flag frozen;
  const auto freeze = [&](const Address& /*sender*/) { std::call_once(frozen, [this] { nodes[0]->Freeze(); }); };
  const auto client = Connect(OptionsVia(0), {.on_frame = freeze, .transport = Choice()});
  const OwnedKv loaded(model.geometry(), kTokens);
  const Findings found = Must(client->Lookup({{prompts[0].tokens}}, Soon()).get()[0]).found;
  const Outcome outcome =
      Must(client->Get({{{prompts[0].tokens}, loaded.view(), found}}, After(std::chrono::seconds(2))).get()[0]);
  std::call_once(frozen, [] {});  // On a busy machine no frame may have come, and a later one must not freeze it.
  const auto on_return = loaded.Bits({0, kTokens});
  EXPECT_EQ(outcome.reason.code(), Code::kDeadlineExceeded);
  nodes[0]->Thaw();
  ExpectAllHit(*client);
  EXPECT_TRUE(loaded.Bits({0, kTokens}) == on_return);
  EXPECT_TRUE(loaded.Bits({0, outcome.tokens}) == prompts[0].kv.Bits({0, outcome.tokens}));
}

TEST_P(FailuresMidway, ANodeThatIsKilledDuringAReadIsReplacedByAReplica) {
  Start(2);
  Store(*Via(0), 1, 40'000);
  std::once_flag killed;
  const auto kill_sender = [&](const Address& sender) {
    std::call_once(killed, [&] { Stop(sender.ToString() == addresses[0] ? 0 : 1, SIGKILL); });
  };
  const auto client = Connect(OptionsVia(0), {.on_frame = kill_sender, .transport = Choice()});
  ExpectAllHit(*client);
  EXPECT_GT(
      CounterValue(*client, "kvtrie_client_failovers_total") + CounterValue(*client, "kvtrie_client_hedges_total"), 0);
  ExpectAllHit(*client);
}

TEST_P(FailuresMidway, TheOnlyNodeKilledDuringAReadLeavesAShortHitAndTheNextCallWorks) {
  constexpr uint32_t kTokens = 80'000;
  Start(1, {"--replicas", "1"});
  Store(*Via(0), 1, kTokens);
  std::once_flag killed;
  const auto kill = [&](const Address& /*sender*/) { std::call_once(killed, [this] { Stop(0, SIGKILL); }); };
  const auto client = Connect(OptionsVia(0), {.on_frame = kill, .transport = Choice()});
  const Loaded hit = Get(*client, prompts[0].tokens);
  EXPECT_EQ(hit.reason.code(), Code::kUnavailable);
  EXPECT_TRUE(hit.kv.Bits({0, hit.tokens}) == prompts[0].kv.Bits({0, hit.tokens}));
  Launch(0);
  const std::vector<Token> tokens = ToyModel::Text(9, 40);
  EXPECT_TRUE(Eventually([&] { return Put(*client, tokens).reason.ok(); }));
  ExpectHit(*client, tokens, 40);
}

TEST_F(Failures, AReadFromANodeThatFreezesIsHedged) {
  Start(2);
  Store(*Via(0), 1, 2048);
  std::unique_ptr<Client> client;
  Findings found;
  // A node that answers late is not asked for frames.
  ASSERT_TRUE(Eventually([&] {
    client = Via(0);
    found = Must(client->Lookup({{prompts[0].tokens}}, Soon()).get()[0]).found;
    const std::vector<Replica>& replicas = found.routes->full.placements.front().replicas;
    return std::ranges::count(replicas, true, &Replica::answered) == 2;
  }));
  nodes[1]->Freeze();
  const OwnedKv loaded(model.geometry(), 2048);
  EXPECT_EQ(Must(client->Get({{{prompts[0].tokens}, loaded.view(), found}}, Soon()).get()[0]).tokens, 2048);
  EXPECT_TRUE(loaded.SameMemory(prompts[0].kv));
  EXPECT_GT(CounterValue(*client, "kvtrie_client_hedges_total"), 0);
}

TEST_P(FailuresMidway, WritesGoOnWithoutAFrozenReplicaWhichIsRepairedLater) {
  Start(2);
  ClientOptions options = OptionsVia(0);
  options.lookup_timeout = std::chrono::seconds(16);
  const auto client = Connect(options, {.transport = Choice()});
  Store(*client, 1, 256);
  const std::vector<Token> tokens = ToyModel::Text(77, 512);
  const OwnedKv kv = model.Prefill(tokens);
  const auto hand_off = client->BeginHandOff({{tokens}, kv.view()}, Soon());
  ASSERT_TRUE(Must(hand_off->AwaitAnnouncement()));
  nodes[1]->Freeze();
  hand_off->AllReady();
  EXPECT_EQ(Must(hand_off->Wait()).tokens, 512);
  EXPECT_EQ(CounterValue(*client, "kvtrie_client_dropped_replicas_total"), 1);
  Store(*client, 3, 256);
  ExpectAllHit(*client);
  nodes[1]->Thaw();
  EXPECT_TRUE(Eventually([this] { return Total("segments") == 2 * 6; }));
}

TEST_F(Failures, AHandOffThatIsGivenUpDoesNotWaitForAFrozenNode) {
  Start(1, {"--replicas", "1"});
  ClientOptions options = OptionsVia(0);
  options.lookup_timeout = std::chrono::seconds(4);
  const auto client = Must(Client::Connect(options));
  const std::vector<Token> tokens = ToyModel::Text(77, 512);
  const OwnedKv kv = model.Prefill(tokens);
  const auto hand_off = client->BeginHandOff({{tokens}, kv.view()}, After(std::chrono::hours(1)));
  ASSERT_TRUE(Must(hand_off->AwaitAnnouncement()));
  nodes[0]->Freeze();
  hand_off->Cancel();
  EXPECT_TRUE(Eventually([&] { return hand_off->done(); }));
  nodes[0]->Thaw();
}

TEST_F(Failures, AReadRepairsADamagedReplica) {
  Start(2);
  std::atomic<bool> spoiled = false;
  const auto spoil_once = [&spoiled](Bytes& frame) {
    if (!spoiled.exchange(true)) frame[300] ^= 1;
  };
  Store(*Connect(OptionsVia(0), {.sent = spoil_once}), 1, 200);
  // Each client prefers a replica of its own.
  EXPECT_TRUE(Eventually([this] {
    ExpectAllHit(*Via(0));
    return Total("integrity_failures_total") == 1;
  }));
  // A read whose hedge wins over the damaged replica leaves the repair to the next.
  EXPECT_TRUE(Eventually([this] {
    ExpectAllHit(*Via(0));
    return Total("segments") == 2;
  }));
}

class Closing : public Cluster {
 protected:
  Closing() {
    Start(1, {"--replicas", "1"});
    Store(*Via(0), 1, 200);
  }

  // It has released a lease, of which the frozen node has yet to hear.
  std::unique_ptr<Client> ReleaseWhileFrozen() {
    ClientOptions options = OptionsVia(0);
    options.lookup_timeout = std::chrono::hours(1);
    options.lease = std::chrono::seconds(30);
    auto client = Must(Client::Connect(options));
    const Findings found = Must(client->Lookup({{prompts[0].tokens}}, Soon()).get()[0]).found;
    EXPECT_GT(Total("leased_bytes"), 0);
    nodes[0]->Freeze();
    return client;
  }
};

TEST_F(Closing, AClientWaitsForASlowNodeToEndItsLease) {
  // A try fails if this machine stalls for longer than a client waits.
  EXPECT_TRUE(Eventually([this] {
    auto client = ReleaseWhileFrozen();
    std::atomic<bool> thawed = false;
    const std::jthread thaw([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(300));
      thawed = true;
      nodes[0]->Thaw();
    });
    client.reset();
    return thawed && Total("leased_bytes") == 0;
  }));
}

TEST_F(Closing, AClientDoesNotWaitOutANodeThatStaysFrozen) {
  ReleaseWhileFrozen().reset();
  nodes[0]->Thaw();
  ExpectAllHit(*Via(0));
}

// Replicas may hold different writes of a prompt, whose parts must not meet in one row.
TEST_F(Failures, RowsThatASecondReplicaHasHalfOverwrittenAreNoHit) {
  Start(2);
  const std::vector<Token> tokens = ToyModel::Text(1, 96);
  const auto writer = Connect(OptionsVia(0, Quality::kLow), {});
  Put(*writer, {tokens.begin(), tokens.begin() + 48});
  Put(*writer, tokens);
  const auto hit_if_replicas_send = [&](std::array<size_t, 2> counts) {
    uint32_t hit = 0;
    // On a busy machine a hedge may take the place of either fetch.
    EXPECT_TRUE(Eventually([&] {
      std::atomic<size_t> fetches = 0;
      std::atomic<size_t> whole_fetches = 0;
      const auto cut = [&](std::vector<CaughtFrame>& frames) {
        if (frames.size() == 4) ++whole_fetches;  // Two segments of two parts.
        frames.resize(std::min(frames.size(), counts.at(fetches++ % 2)));
      };
      const auto reader = Connect(OptionsVia(0, Quality::kLow), {.fetched = cut});
      hit = Get(*reader, tokens).tokens;
      return whole_fetches == 2 && CounterValue(*reader, "kvtrie_client_hedges_total") == 0;
    }));
    return hit;
  };
  EXPECT_EQ(hit_if_replicas_send({2, 0}), 48);
  EXPECT_EQ(hit_if_replicas_send({2, 2}), 48);
  EXPECT_EQ(hit_if_replicas_send({2, 1}), 0);
}

TEST_F(Failures, CallsMeetTheirDeadlinesWhileEachNodeOrEtcdIsFrozenAndAllRejoin) {
  Etcd etcd;
  Start(3, {"--etcd", etcd.endpoints()[0].ToString()});
  Store(*Via(0), 6, 600);
  Traffic traffic(OptionsVia(0), prompts);
  for (size_t frozen = 0; frozen < 3; ++frozen) {
    traffic.NoteFrozen(&addresses[frozen]);
    nodes[frozen]->Freeze();
    EXPECT_TRUE(Eventually([&] { return SeriesOf((frozen + 1) % 3, "members") == 2; }));
    traffic.AwaitCalls(20);
    nodes[frozen]->Thaw();
    AwaitSettled();
    traffic.AwaitAnswerOf(addresses[frozen]);
    traffic.NoteFrozen(nullptr);
  }
  etcd.Freeze();
  EXPECT_TRUE(Eventually([this] { return !ReportOf(0).membership_error().empty(); }));
  std::this_thread::sleep_for(std::chrono::seconds(2));  // The leases run out.
  traffic.AwaitCalls(20);
  EXPECT_THAT(Series("members"), testing::Each(3));
  etcd.Thaw();
  EXPECT_TRUE(Eventually([this] { return ReportOf(0).membership_error().empty(); }));
  AwaitSettled();
  EXPECT_EQ(traffic.tally().overdue, 0);
  EXPECT_EQ(traffic.tally().short_reads, 0);
  EXPECT_LE(traffic.tally().timed_out, 2 * 3);  // The breaker: a transfer that was under way, and one lookup.
}

TEST_F(Failures, ANodeThatIsStoppedAndAddedAgainEmptyCostsFewTimeoutsAndGetsItsShare) {
  Start(3);
  Store(*Via(0), 150, 24);
  {
    const Traffic traffic(OptionsVia(0), prompts);
    traffic.AwaitCalls(20);
    Stop(2, SIGTERM);
    AwaitSettled();
    std::filesystem::remove_all(folder.path() / "node-2");
    Launch(2);
    AwaitSettled();
    traffic.AwaitCalls(20);
    EXPECT_LE(traffic.tally().timed_out, 2);
    EXPECT_EQ(traffic.tally().short_reads, 0);
    EXPECT_EQ(traffic.tally().failed_writes, 0);
  }
  EXPECT_TRUE(Eventually([this] { return std::abs(SeriesOf(2, "segments") / Total("segments") - 1.0 / 3) < 0.04; }));
}

TEST_F(Failures, RestartingEveryNodeInTurnCostsNoHit) {
  Start(3);
  Store(*Via(0), 10, 600);
  const Traffic traffic(OptionsVia(0), prompts);
  for (size_t index = 0; index < 3; ++index) {
    traffic.AwaitCalls(20);
    Stop(index, SIGTERM);
    traffic.AwaitCalls(20);
    Launch(index);
    AwaitSettled();
  }
  EXPECT_EQ(traffic.tally().short_reads, 0);
  ExpectAllHit(*Via(2));
}

}  // namespace
}  // namespace kvtrie::test
