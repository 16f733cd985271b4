// Drops by salt, and what they and expiry leave on the disk.
#include "common/keys/salt_tag.h"
#include "services/shard/cache_store.h"
#include "tests/support/hooked_disk.h"
#include "tests/support/made_up_blocks.h"
#include "tests/support/rig.h"

namespace kvtrie::test {
namespace {

class Erasure : public Rig {
 protected:
  void PutAs(Client& client, Prompt prompt, std::chrono::milliseconds ttl = {}) {
    const OwnedKv kv = model.Prefill(prompt.tokens);
    Must(Must(client.Put({{.prompt = std::move(prompt), .kv = kv.view(), .ttl = ttl}}, Soon()).get()[0]).reason);
  }

  static uint32_t StoredAs(Client& client, Prompt prompt) {
    return Must(client.Lookup({std::move(prompt)}, Soon()).get()[0]).tokens;
  }

  [[nodiscard]] bool LiesOnDisk(const std::vector<Token>& tokens) const {
    return AnyFileHolds(settings.data_dirs[0], AsText(model.Prefill(tokens).Bits({20, 21})).substr(0, 64));
  }

  uint64_t DropSalt(std::string_view salt) {
    v1::Tombstone drop;
    drop.set_salt_tag(TagOfSalt(salt));
    const uint64_t removed = node->store().Drop(drop);
    Must(node->store().Wipe(Soon()));
    return removed;
  }
};

TEST_F(Erasure, ADropTakesOneUsersKvAndThatOfUnknownUsersOffTheDisk) {
  const auto client = ConnectRaw();
  const std::vector<Prompt> gone = {{ToyModel::Text(1, 600), "ann"},
                                    {ToyModel::Text(2, 40), std::string("an adapter's\0ann", 16)},
                                    {.tokens = ToyModel::Text(3, 40), .salt = "a digest", .salt_tag = TagOfSalt("ann")},
                                    {.tokens = ToyModel::Text(4, 40), .salt = "a key", .salt_tag = kUnknownSalt}};
  const std::vector<Prompt> kept = {{ToyModel::Text(5, 600), "bob"}, {ToyModel::Text(6, 40)}};
  for (const auto* prompts : {&gone, &kept}) {
    for (const Prompt& prompt : *prompts) PutAs(*client, prompt);
  }
  Must(Must(client->Pin({gone[0]}, Soon()).get()[0]).reason);
  StartNode();
  ASSERT_TRUE(LiesOnDisk(gone[0].tokens));
  EXPECT_EQ(DropSalt("ann"), 6);
  for (const Prompt& prompt : gone) EXPECT_FALSE(LiesOnDisk(prompt.tokens) || StoredAs(*client, prompt) > 0);
  PutAs(*client, gone[1]);
  StartNode();
  EXPECT_EQ(StoredAs(*client, gone[1]), 40);
  for (const Prompt& prompt : kept)
    EXPECT_TRUE(LiesOnDisk(prompt.tokens) && StoredAs(*client, prompt) == prompt.tokens.size());
}

TEST_F(Erasure, ItTakesTheUsersRecordsOfNearDuplicatesAndObjectsButNoProfile) {
  ClientOptions options = Options(Quality::kHigh);
  options.near_duplicates = true;
  const auto client = Must(Client::Connect(options));
  const auto store_all = [&](const std::string& salt) {
    PutAs(*client, {ToyModel::Text(1, 600), salt});
    Must(client->PutObject({.name = "note", .salt = salt}, AsBytes("of that user"), Soon()).get());
  };
  store_all("bob");
  const double entries = node->metrics().entries.Value();
  store_all("ann");
  EXPECT_GT(DropSalt("ann"), 4);
  EXPECT_EQ(node->metrics().entries.Value(), entries);
  EXPECT_EQ(DropSalt("nobody"), 0);
}

TEST_F(Erasure, ItTakesAHandOffThatASlowReaderStillWatches) {
  CacheStore& store = node->store();
  const Caller caller = PatientCaller();
  const BlockPath path = MadeUpPath(1, 0);
  const WriteTerms terms = {.label = ModelLabel::Of({}), .write_id = 1, .hand_off = true};
  const SharedPendingWrite write = Must(store.BeginWrite(caller, SegmentKey{path, 0, path.anchor, {0, 2, 0, 1}},
                                                         std::make_shared<const WriteTerms>(terms)));
  const std::string secret = "the first layer of a hand-off";
  const StoredBlob blob = StoredBlob::Frame({0, 1, 0, 1}, secret.size());
  const std::shared_ptr<Blob> frame = Must(SyncWait(store.Reserve(caller, *write, blob)));
  std::ranges::copy(secret, frame->bytes().begin());
  Must(store.Append(write, blob, frame));
  Watch watch;
  store.Resolve(caller, {&path, 1}, &watch);
  Must(store.Sync(Soon()));
  ASSERT_TRUE(watch.awaited == 1 && AnyFileHolds(settings.data_dirs[0], secret));
  DropSalt("ann");
  EXPECT_FALSE(AnyFileHolds(settings.data_dirs[0], secret));
  EXPECT_FALSE(store.EndWatch(watch).ok());
  EXPECT_EQ(node->metrics().stored_bytes.Value(), 0);
}

TEST_F(Erasure, ADropKeepsPaceWithTheDiskSoThatNoWriteQueuesBehindAllOfIt) {
  const auto erased = std::make_shared<std::atomic<int>>();
  settings.wrap_disk = [erased](std::unique_ptr<Tier> disk) {
    const auto slowly = [erased] {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      ++*erased;
    };
    return std::make_unique<HookedDisk>(std::move(disk), [] { return Status(); }, [] {}, slowly);
  };
  StartNode();
  MadeUpWriter writer(node->store(), 1);
  for (uint64_t prompt = 0; prompt < 300; ++prompt) writer.Write(prompt, 0);
  Must(node->store().Sync(Soon()));
  v1::Tombstone drop;
  drop.set_tenant("default");
  EXPECT_EQ(node->store().Drop(drop), 300);
  EXPECT_GT(*erased, 250);
}

TEST_F(Erasure, WhatHasExpiredLeavesTheDiskByItself) {
  settings.time = &node_time;
  settings.wipe_interval = std::chrono::milliseconds(200);
  StartNode();
  const std::vector<Token> tokens = ToyModel::Text(1, 40);
  PutAs(*ConnectRaw(), {tokens}, std::chrono::hours(1));
  Must(node->store().Sync(Soon()));
  ASSERT_TRUE(LiesOnDisk(tokens));
  node_time.Advance(std::chrono::hours(2));
  EXPECT_TRUE(Eventually([&] { return !LiesOnDisk(tokens); }));
}

}  // namespace
}  // namespace kvtrie::test
