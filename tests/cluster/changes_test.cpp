// Planned changes of the membership, under load. None may cost a hit.
#include <spdlog/spdlog.h>

#include <latch>
#include <random>

#include "client/lookup/lookup.h"
#include "common/base/sleep.h"
#include "tests/support/cluster.h"

namespace kvtrie::test {
namespace {

// One client keeps storing prompts, and two others keep reading any that has been stored. The prompts differ in their
// salts.
class ReadersAndWriter {
 public:
  ReadersAndWriter(ClientOptions options, const ToyModel& model)
      : options_(std::move(options)), kv_(model.Prefill(tokens_)) {
    options_.lease = ClientOptions().lease;
    const std::shared_ptr<Client> writer = Must(Client::Connect(options_));
    while (stored_ < kStoredBefore) Must(Write(*writer));
    threads_.emplace_back([this, writer](const std::stop_token& stop) {
      for (; !stop.stop_requested(); SleepUntil(stop, After(std::chrono::milliseconds(50)))) {
        const Status written = Write(*writer);
        EXPECT_TRUE(written.ok()) << written.message();
        ++writes_;
      }
    });
    for (const uint32_t seed : {1U, 2U}) {
      const std::shared_ptr<Client> reader = Must(Client::Connect(options_));
      threads_.emplace_back([this, seed, reader](const std::stop_token& stop) {
        for (std::minstd_rand random(seed); !stop.stop_requested(); SleepUntil(stop, After(kPause)))
          Read(*reader, static_cast<uint32_t>(random() % stored_));
      });
    }
  }

  void AwaitCalls() const {
    EXPECT_TRUE(Eventually(
        [this, lookups = lookups_ + 20, writes = writes_ + 2] { return lookups_ >= lookups && writes_ >= writes; }));
  }

  // Ends the load, and reads every prompt once more.
  void ExpectNoShortLookup(Client& last_reader) {
    AwaitCalls();
    threads_.clear();
    for (uint32_t prompt = 0; prompt < stored_; ++prompt) Read(last_reader, prompt);
    testing::Test::RecordProperty("short_of_all_lookups", Concat(short_lookups_.load(), " of ", lookups_.load()));
    EXPECT_EQ(short_lookups_, 0) << "of " << lookups_;
    EXPECT_EQ(short_gets_, 0);
  }

 private:
  static constexpr uint32_t kTokens = 1024;
  static constexpr uint32_t kStoredBefore = 40;
  static constexpr uint32_t kMostStored = 300;  // So that nothing is evicted, however long the test takes.
  static constexpr auto kPause = std::chrono::milliseconds(5);

  Status Write(Client& writer) {
    const Prompt prompt = {tokens_, std::to_string(stored_ % kMostStored)};
    const Outcome outcome = Must(writer.Put({{prompt, kv_.view()}}, Soon()).get()[0]);
    if (outcome.reason.ok() && stored_ < kMostStored) ++stored_;
    return outcome.reason;
  }

  void Read(Client& reader, uint32_t number) {
    const Prompt prompt = {tokens_, std::to_string(number)};
    const Outcome lookup = Must(reader.Lookup({prompt}, Soon()).get()[0]);
    const OwnedKv loaded(kv_.geometry(), kTokens);
    const Outcome get = Must(reader.Get({{prompt, loaded.view(), lookup.found}}, Soon()).get()[0]);
    EXPECT_TRUE(get.tokens < kTokens || loaded.SameMemory(kv_));
    ++lookups_;
    if (get.tokens == kTokens) return;
    ++(lookup.found.longest() < kTokens ? short_lookups_ : short_gets_);
    spdlog::warn("prompt {} of {} ended at token {}: {}", number, stored_.load(), get.tokens, get.reason.message());
  }

  ClientOptions options_;
  const std::vector<Token> tokens_ = ToyModel::Text(1, kTokens);
  const OwnedKv kv_;
  std::atomic<uint32_t> stored_ = 0;
  std::atomic<int> writes_ = 0;
  std::atomic<int> lookups_ = 0;
  std::atomic<int> short_lookups_ = 0;
  std::atomic<int> short_gets_ = 0;
  std::vector<std::jthread> threads_;
};

class Changes : public Cluster {
 protected:
  Changes() {
    memory = "1GiB";
    disk = "10GiB";
    member_timeout = "10s";
  }

  // The rate makes a move last for many lookups.
  void StartWith(size_t count, std::vector<std::string> flags = {}) {
    flags.insert(flags.end(), {"--move-rate", "4MiB"});
    Start(count, std::move(flags));
  }

  void AwaitReady(size_t index) {
    EXPECT_TRUE(Eventually([&] { return SeriesOf(index, "ready") == 1; }));
  }

  // With a shift, each comes back at the address that many further on.
  void RestartInTurn(size_t count, int signal, bool awaits_readiness, size_t shift = 0) {
    ReadersAndWriter load(OptionsVia(0), model);
    for (size_t index = 0; index < count; ++index) {
      Stop(index, signal);
      load.AwaitCalls();
      names[index + shift] = names[index];
      Launch(index + shift);
      if (!awaits_readiness) continue;
      AwaitReady(index + shift);
      load.AwaitCalls();
    }
    load.ExpectNoShortLookup(*Via(shift));
  }
};

// Each newcomer's list has only the four and itself.
TEST_F(Changes, GrowingFromFourToTwelveAtOnceCostsNoHit) {
  disk.clear();
  StartWith(4);
  const auto idle = Via(0);
  ReadersAndWriter load(OptionsVia(0), model);
  std::latch launched(8);
  std::vector<std::jthread> parents;  // A node dies with the thread that made it.
  for (size_t index = 4; index < 12; ++index) {
    parents.emplace_back([&, index](const std::stop_token& stop) {
      EXPECT_NO_THROW(Launch(index));
      launched.count_down();
      SleepUntil(stop, After(std::chrono::hours(1)));
    });
  }
  launched.wait();
  AwaitSettled();
  load.ExpectNoShortLookup(*idle);
  EXPECT_THAT(Series("segments"), testing::Each(testing::Gt(0)));
}

TEST_F(Changes, RestartingSixInTurnWithDataFoldersCostsNoHit) {
  StartWith(6);
  RestartInTurn(6, SIGTERM, /*awaits_readiness=*/false);
}

TEST_F(Changes, RestartingSixInTurnWithoutDataFoldersCostsNoHit) {
  disk.clear();
  StartWith(6);
  RestartInTurn(6, SIGTERM, /*awaits_readiness=*/false);
}

TEST_F(Changes, ANodeThatIsReadyAtANewAddressHasItsShareSoTheNextMayEvenBeKilled) {
  disk.clear();
  StartWith(4);
  RestartInTurn(3, SIGKILL, /*awaits_readiness=*/true, /*shift=*/4);
}

TEST_F(Changes, RestartingInTurnWithOneReplicaAndAHandOverCostsNoHit) {
  disk.clear();
  StartWith(3, {"--replicas", "1", "--stop-hand-over", "60s", "--stop-grace", "60s"});
  RestartInTurn(2, SIGTERM, /*awaits_readiness=*/true);
}

TEST_F(Changes, AGetTurnsToAnOwnerThatWasFilledAfterItsLookup) {
  disk.clear();
  member_timeout = "120s";
  Start(2);
  const auto client = Via(0);
  Store(*client, 1, 200);
  Findings found = Must(client->Lookup({{prompts[0].tokens}}, Soon()).get()[0]).found;
  Routes routes = *found.routes;
  for (Replica& replica : routes.full.placements.at(0).replicas) {
    replica.answered = true;
    replica.end = replica.node->address() == addresses[0] ? 200 : 0;
  }
  found.routes = std::make_shared<const Routes>(std::move(routes));
  Stop(0, SIGKILL);
  const OwnedKv loaded(model.geometry(), 200);
  EXPECT_EQ(Must(client->Get({{{prompts[0].tokens}, loaded.view(), found}}, Soon()).get()[0]).tokens, 200);
  EXPECT_TRUE(loaded.SameMemory(prompts[0].kv));
}

TEST_F(Changes, AWriteThatEndsAsItsOnlyNodeStopsReachesTheReplicaThatCameBack) {
  disk.clear();
  member_timeout = "120s";
  Start(2, {"--stop-grace", "60s"});
  Stop(1, SIGKILL);
  const auto client = Via(0);
  const std::vector<Token> tokens = ToyModel::Text(1, 600);
  const OwnedKv kv = model.Prefill(tokens);
  const auto hand_off = client->BeginHandOff({{tokens}, kv.view()}, Soon());
  ASSERT_TRUE(Must(hand_off->AwaitAnnouncement()));
  Launch(1);
  AwaitReady(1);
  kill(nodes[0]->id(), SIGTERM);
  EXPECT_TRUE(Eventually([this] { return SeriesOf(0, "ready") == 0; }));
  hand_off->AllReady();
  EXPECT_EQ(Must(hand_off->Wait()).tokens, 600);
  Stop(0, SIGTERM);
  ExpectHit(*Via(1), tokens, 600);
}

TEST_F(Changes, ANodeThatHasLostItsNameToAnotherKeepsNoNewcomerFromGettingReady) {
  disk.clear();
  Start(2);
  names[2] = names[1];
  Launch(2);
  Launch(3);
  AwaitReady(3);
}

// The newcomer stays empty, since the other can hardly copy.
TEST_F(Changes, AReaderWaitsForALateReplicaIfTheOtherHasJustStarted) {
  disk.clear();
  member_timeout = "120s";
  Start(2, {"--move-rate", "1"});
  Store(*Via(0), 3, 600);
  Stop(1, SIGKILL);
  Launch(1);
  ASSERT_TRUE(Eventually([this] { return std::ranges::any_of(ReportOf(0).view().members(), &v1::Member::joining); }));
  EXPECT_EQ(SeriesOf(1, "ready"), 0);
  ClientOptions options = OptionsVia(0);
  options.lookup_timeout = std::chrono::seconds(16);  // A replica that another can stand in for gets an eighth.
  const auto client = Must(Client::Connect(options));
  ExpectAllHit(*client);
  nodes[0]->Freeze();
  const std::jthread thaw([this] {
    std::this_thread::sleep_for(std::chrono::seconds(3));
    nodes[0]->Thaw();
  });
  ExpectAllHit(*client);
}

TEST_F(Changes, NodesThatNameTheirZonesCanLoseAWholeOne) {
  disk.clear();
  member_timeout = "2s";
  Start(4);
  const auto client = Via(0);
  Store(*client, 40, 32);
  for (size_t index = 0; index < 4; ++index) {
    Stop(index, SIGKILL);
    Launch(index, {"--zone", index < 2 ? "east" : "west", "--host", ""});
    AwaitReady(index);
    ExpectAllHit(*client);
  }
  AwaitSettled();
  Stop(2, SIGKILL);
  Stop(3, SIGKILL);
  ExpectAllHit(*client);
}

}  // namespace
}  // namespace kvtrie::test
