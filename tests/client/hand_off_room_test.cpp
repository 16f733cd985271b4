// What a hand-off may take of a node.
#include "tests/support/hooked_disk.h"
#include "tests/support/rig.h"

namespace kvtrie::test {
namespace {

// A block has 1 MiB.
class HandOffRoom : public Rig {
 protected:
  HandOffRoom() {
    options.model.geometry.layers.assign(2, {.heads = 4, .key_dim = 128, .value_dim = 128});
    options.codec = CodecId::kRaw;
  }

  void StartSmallNode() {
    settings.data_dirs.clear();
    settings.memory_bytes = 16 * kMiB;
    StartNode();
  }

  std::unique_ptr<HandOff> Begin(uint32_t seed, uint32_t blocks, std::chrono::milliseconds ttl = {}) {
    KvView view = kv->view();
    view.tokens = blocks * kBlockTokens;
    return client->BeginHandOff({.prompt = {ToyModel::Text(seed, view.tokens)}, .kv = view, .ttl = ttl}, Soon());
  }

  void SetUp() override {
    client = Must(Client::Connect(options));
    kv = std::make_unique<OwnedKv>(options.model.geometry, 30 * kBlockTokens);
  }

  ClientOptions options = Options();
  std::unique_ptr<OwnedKv> kv;
  std::unique_ptr<Client> client;
};

TEST_F(HandOffRoom, OneThatIsTooLargeIsCutAtOnceAndKeepsItsHead) {
  StartSmallNode();
  const auto hand_off = Begin(1, 30);
  EXPECT_FALSE(Must(hand_off->AwaitAnnouncement()));
  EXPECT_EQ(node->metrics().cut_hand_offs.Value(), 1);
  hand_off->AllReady();
  const Outcome outcome = Must(hand_off->Wait());
  EXPECT_TRUE(Fails(outcome.reason, Code::kExhausted, "no room for the hand-off"));
  EXPECT_GE(outcome.tokens, 8 * kBlockTokens);
  EXPECT_LT(outcome.bytes, uint64_t{outcome.tokens / kBlockTokens + 1} * kMiB);
  EXPECT_EQ(node->metrics().promised_bytes.Value(), 0);
}

TEST_F(HandOffRoom, OneThatFindsNoRoomIsRefusedBeforeItsLayersAndNoneEvictsInVain) {
  StartSmallNode();
  const auto stored = Begin(1, 8);
  stored->AllReady();
  ASSERT_EQ(Must(stored->Wait()).tokens, 8 * kBlockTokens);

  const auto large = Begin(2, 30);
  Must(large->AwaitAnnouncement());
  EXPECT_EQ(Must(Begin(3, 4)->Wait()).reason.code(), Code::kExhausted);
  large->Cancel();
  EXPECT_TRUE(Eventually([this] { return node->metrics().promised_bytes.Value() == 0; }));
  EXPECT_EQ(Stored(*client, ToyModel::Text(1, size_t{8} * kBlockTokens)), 8 * kBlockTokens);
  EXPECT_TRUE(Must(Begin(3, 4)->AwaitAnnouncement()));
}

TEST_F(HandOffRoom, OneWithAShortLifeNeverTouchesTheDisk) {
  settings.time = &node_time;
  std::atomic<int> writes = 0;
  settings.wrap_disk = [&writes](std::unique_ptr<Tier> disk) {
    return std::make_unique<HookedDisk>(std::move(disk), [] { return Status(); }, [&writes] { ++writes; });
  };
  StartNode();
  const int at_start = writes;
  const auto hand_off = Begin(1, 4, std::chrono::seconds(50));
  hand_off->AllReady();
  ASSERT_EQ(Must(hand_off->Wait()).tokens, 4 * kBlockTokens);
  node_time.Advance(std::chrono::minutes(1));
  EXPECT_TRUE(Eventually([this] { return node->metrics().segments.Value() == 0; }));
  EXPECT_EQ(writes, at_start);

  const auto lasting = Begin(2, 4);
  lasting->AllReady();
  Must(lasting->Wait());
  EXPECT_TRUE(Eventually([&] { return writes >= at_start + 8; }));
  StopNode();
}

}  // namespace
}  // namespace kvtrie::test
