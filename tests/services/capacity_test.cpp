// A node inside its limits.
#include <thread>

#include "tests/support/random.h"
#include "tests/support/rig.h"

namespace kvtrie::test {
namespace {

class Capacity : public Rig {
 protected:
  void Limit(uint64_t memory, uint64_t disk) {
    settings.memory_bytes = memory;
    settings.disk_bytes = disk;
    if (disk == 0) settings.data_dirs.clear();
    StartNode();
  }

  // Stores a prompt whose KV does not matter.
  Outcome Fill(Client& client, const std::vector<Token>& tokens) {
    return Put(client, tokens, OwnedKv(model.geometry(), static_cast<uint32_t>(tokens.size())));
  }

  // Writes twenty times both tiers in mixed sizes, while one exact prompt and one lossy prompt stay in use.
  void Churn() {
    const auto exact = ConnectRaw();
    const auto lossy = Connect(Quality::kHigh);
    const std::vector<Token> hot = ToyModel::Text(0, 600);
    Put(*exact, hot);
    Put(*lossy, hot);
    const std::vector<Token> cold = ToyModel::Text(1, 300);
    Put(*exact, cold);

    Random random(2);
    uint64_t written = 0;
    for (uint32_t seed = 2; written < 20 * (settings.memory_bytes + settings.disk_bytes); ++seed) {
      const auto length = random.Between<uint32_t>(4, seed % 3 == 0 ? 40 : 1200);
      const Outcome sent = Fill(*exact, ToyModel::Text(seed, length));
      ASSERT_EQ(sent.tokens, length) << sent.reason.message();
      written += sent.bytes;
      ASSERT_EQ(Get(*exact, hot).tokens, 600);
      ASSERT_EQ(Stored(*lossy, hot), 600);
      ASSERT_LE(node->metrics().memory_bytes.Value(), settings.memory_bytes);
    }
    ExpectHit(*exact, hot, 600);
    ExpectHit(*ConnectReader(Quality::kHigh), hot, 600);
    ExpectHit(*exact, cold, 0);
    EXPECT_EQ(node->metrics().disk_write_failures.Value(), 0);
    EXPECT_GT(node->metrics().stored_bytes.Value(), 0.9 * node->metrics().capacity_bytes.Value());
  }
};

TEST_F(Capacity, PutsSucceedAndBlocksInUseHitThroughTwentyTimesBothTiers) {
  Limit(4 * kMiB, 12 * kMiB);
  uint64_t peak = 0;
  {
    const std::jthread watcher([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
        peak = std::max(peak, BytesUnder(settings.data_dirs[0]));
      }
    });
    Churn();
  }
  EXPECT_LE(peak, settings.disk_bytes);
  EXPECT_GT(peak, settings.disk_bytes / 2);
}

TEST_F(Capacity, SoDoTheyWithMemoryAlone) {
  Limit(8 * kMiB, 0);
  Churn();
}

TEST_F(Capacity, APromptLargerThanMemoryComesBackFromDisk) {
  Limit(4 * kMiB, 64 * kMiB);
  const std::vector<Token> tokens = ToyModel::Text(1, 9000);
  const auto client = ConnectRaw();
  EXPECT_GT(Put(*client, tokens).bytes, settings.memory_bytes);
  ExpectHit(*client, tokens, 9000);
}

TEST_F(Capacity, APromptLargerThanTheNodeKeepsItsHead) {
  Limit(4 * kMiB, 0);
  const std::vector<Token> tokens = ToyModel::Text(1, 9000);
  const auto client = ConnectRaw();
  const Outcome sent = Put(*client, tokens);
  EXPECT_TRUE(Fails(sent.reason, Code::kExhausted, "--memory"));
  EXPECT_GT(sent.tokens, 4000);
  ExpectHit(*client, tokens, sent.tokens);
}

TEST_F(Capacity, ExtendingAnOldPromptFromAShortLinkEvictsOthers) {
  Limit(4 * kMiB, 0);
  const std::vector<Token> tokens = ToyModel::Text(0, 2048);
  const auto client = ConnectRaw();
  Put(*client, Branch(tokens, 260, 260));
  for (uint32_t seed = 1; seed <= 50; ++seed) Fill(*client, ToyModel::Text(seed, 90));
  ASSERT_EQ(node->metrics().evictions.Value(), 0);
  EXPECT_EQ(Put(*client, tokens).tokens, 2048);
  ExpectHit(*client, tokens, 2048);
}

TEST_F(Capacity, AFrameThatCouldNeverFitEvictsNothing) {
  Limit(4 * kMiB, 64 * kMiB);
  const std::vector<Token> tokens = ToyModel::Text(1, 256);
  Put(*ConnectRaw(), tokens);
  ClientOptions options = Options();
  options.model.geometry.layers = {{64, 128, 128, {}}};
  const Outcome sent = Put(*Must(Client::Connect(options)), tokens, OwnedKv(options.model.geometry, 256));
  EXPECT_TRUE(Fails(sent.reason, Code::kExhausted, "--memory"));
  ExpectHit(*ConnectRaw(), tokens, 256);
}

TEST_F(Capacity, TheIndexOfTinyEntriesStaysInsideMemory) {
  Limit(4 * kMiB, 64 * kMiB);
  const auto client = ConnectRaw();
  for (Token token = 0; token < 4000; ++token) ASSERT_EQ(Fill(*client, {token}).tokens, 1);
  EXPECT_LT(node->metrics().entries.Value(), 3500);
  EXPECT_EQ(Stored(*client, {3999}), 1);
  EXPECT_EQ(Stored(*client, {0}), 0);
}

TEST_F(Capacity, ARestartWithASmallerDiskKeepsTheNewest) {
  const auto client = ConnectRaw();
  for (uint32_t seed = 0; seed < 20; ++seed) Fill(*client, ToyModel::Text(seed, 1000));
  Limit(4 * kMiB, 8 * kMiB);
  EXPECT_EQ(Stored(*client, ToyModel::Text(0, 1000)), 0);
  EXPECT_EQ(Stored(*client, ToyModel::Text(19, 1000)), 1000);
  // The files shrink in the background, and a write waits until they leave it room.
  EXPECT_TRUE(Eventually([this] { return BytesUnder(settings.data_dirs[0]) <= settings.disk_bytes; }));
  EXPECT_EQ(Fill(*client, ToyModel::Text(20, 1000)).tokens, 1000);
  StopNode();
  EXPECT_LE(BytesUnder(settings.data_dirs[0]), settings.disk_bytes);
}

}  // namespace
}  // namespace kvtrie::test
