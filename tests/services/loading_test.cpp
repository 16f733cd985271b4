// A node that serves while it loads its index.
#include "tests/support/folder.h"
#include "tests/support/hooked_disk.h"
#include "tests/support/made_up_blocks.h"
#include "tests/support/waiting.h"

namespace kvtrie::test {
namespace {

using namespace std::chrono_literals;

// The load stops after its first step, until a test lets it go on. By then the late prompts have not had their turn.
class Loading : public testing::TestWithParam<bool> {
 protected:
  static constexpr uint64_t kPrompts = 500;
  static constexpr uint32_t kBlocks = 3;
  static constexpr uint64_t kLate = kPrompts - 1;

  Loading() {
    if (GetParam()) {
      settings.data_dirs.push_back(folder.path() / "second");
      std::ofstream(settings.disk_key = folder.path() / "key") << std::string(64, 'a');
    }
    settings.time = &time;
    Restart();
    MadeUpWriter writer(*store, 2, 1024);
    for (uint64_t prompt = 0; prompt < kPrompts; ++prompt) {
      for (uint32_t block = 0; block < kBlocks; ++block) writer.Write(prompt, block);
    }
    settings.entries_before_serving = 0;
    settings.wrap_disk = [this](std::unique_ptr<Tier> real) {
      auto disk = std::make_unique<HookedDisk>(std::move(real), [] { return Status(); });
      disk->before_list = [this](EntryId first) { return first != kNoEntry && held ? Damaged("held") : Status(); };
      disk->before_list_tagged = [this] { return tags_fail ? Damaged("mending") : Status(); };
      return disk;
    };
  }

  void Restart() {
    store.reset();
    held = true;
    store = Must(CacheStore::Open(settings, metrics, shares));
  }

  void FinishLoading() {
    ASSERT_TRUE(store->loading());
    held = false;
    Must(store->AwaitLoaded(Soon()));
    EXPECT_EQ(metrics.loading.Value(), 0);
  }

  uint32_t BlocksOf(uint64_t prompt, const LookupTerms& terms = {}) {
    const std::vector paths = {MadeUpPath(prompt, 0), MadeUpPath(prompt, 1), MadeUpPath(prompt, 2)};
    const LookupAnswer answer = Must(store->Lookup(PatientCaller(), paths, terms));
    uint32_t blocks = 0;
    while (blocks < kBlocks && answer.matches[blocks].end == paths[blocks].range.end) ++blocks;
    return blocks;
  }

  TemporaryFolder folder;
  TimeSource time;
  NodeSettings settings = {.data_dirs = {folder.path() / "data"}, .memory_bytes = 32 * kMiB, .disk_bytes = 64 * kMiB};
  Shares shares = {{kDefaultTenant, 1}};
  std::atomic<bool> held = true;
  bool tags_fail = false;
  prometheus::Registry registry;
  NodeMetrics metrics{registry};
  std::unique_ptr<CacheStore> store;
};

INSTANTIATE_TEST_SUITE_P(OnOneDriveOrTwoEncrypted, Loading, testing::Bool());

TEST_P(Loading, WhatIsAskedForIsFoundAtOnceAndCountedOnce) {
  const double stored = metrics.stored_bytes.Value();
  for (const bool index_is_lost : {false, true}) {
    store.reset();
    if (index_is_lost) std::filesystem::remove_all(DriveIn(settings.data_dirs[0]) / "index");
    Restart();
    const double loaded = metrics.segments.Value();
    ASSERT_LT(loaded, kPrompts * kBlocks / 2);
    EXPECT_EQ(metrics.loading.Value(), 1);
    EXPECT_EQ(BlocksOf(kLate), kBlocks);
    EXPECT_TRUE(ReadsWhole(*store, kLate - 1));
    EXPECT_EQ(BlocksOf(kPrompts), 0);
    EXPECT_EQ(metrics.segments.Value(), loaded + kBlocks + 1);
    FinishLoading();
    EXPECT_EQ(metrics.segments.Value(), kPrompts * kBlocks);
    EXPECT_EQ(metrics.stored_bytes.Value(), stored);
    EXPECT_TRUE(ReadsWhole(*store, kLate));
  }
}

TEST_P(Loading, WhatIsNotLoadedCountsAsStoredButForTheRoomThatWritersMayBorrow) {
  MadeUpWriter large(*store, 1, 17'000);
  for (uint64_t prompt = kPrompts; prompt < kPrompts + 1500; ++prompt) large.Write(prompt, 0);
  const double stored = metrics.stored_bytes.Value();
  for (const bool index_is_lost : {false, true}) {
    store.reset();
    if (index_is_lost) std::filesystem::remove_all(DriveIn(settings.data_dirs[0]) / "index");
    Restart();
    ASSERT_LT(metrics.segments.Value(), kPrompts * kBlocks);  // So none of the large ones is loaded.
    // The estimate lacks what the entries take in the disk's index.
    const double estimate = metrics.stored_bytes.Value() + metrics.capacity_bytes.Value() / 8;
    EXPECT_GT(estimate, 0.85 * stored);
    EXPECT_LE(estimate, stored);
    FinishLoading();
    EXPECT_EQ(metrics.stored_bytes.Value(), stored);
  }
}

TEST_P(Loading, WhatCannotBeLoadedIsAMissForAReaderAndNotForAWriter) {
  Restart();
  tags_fail = true;
  EXPECT_EQ(BlocksOf(kLate), 0);
  const BlockPath path = MadeUpPath(kLate, 0);
  EXPECT_TRUE(Fails(store->Lookup(PatientCaller(), {&path, 1}, {.purpose = v1::LookupRequest::PURPOSE_WRITE}),
                    Code::kExhausted, "still being loaded"));
  EXPECT_FALSE(store->Release(PatientCaller(), {}, {{1}}).ok());
}

TEST_P(Loading, ADropCountsWhatWasNotLoaded) {
  Restart();
  v1::Tombstone drop;
  drop.set_tenant(kDefaultTenant);
  EXPECT_LT(store->Drop(drop), kPrompts * kBlocks);
  v1::Tombstone other;
  other.set_tenant("other");
  store->Drop(other);
  FinishLoading();
  EXPECT_EQ(store->RemovedBy(drop), kPrompts * kBlocks);
  EXPECT_EQ(store->RemovedBy(other), 0);
}

TEST_P(Loading, AnotherTenantFindsNothing) {
  Restart();
  const BlockPath path = MadeUpPath(kLate, 0);
  EXPECT_EQ(Must(store->Lookup({"other", Soon()}, {&path, 1}, {})).matches[0].end, 0);
}

TEST_P(Loading, WhatWentMeanwhileStaysGoneAndWhatWasWrittenAgainIsStoredOnce) {
  Restart();
  const BlockPath evicted = MadeUpPath(kLate, 0);
  store->Evict(PatientCaller(), store->Resolve(PatientCaller(), {&evicted, 1}, nullptr).at(0).segment);
  EXPECT_EQ(BlocksOf(kLate), 0);
  MadeUpWriter writer(*store, 2);
  writer.Write(kLate - 1, 0);
  writer.Write(kPrompts, 0);
  for (int round = 0; round < 2; ++round, Restart()) {
    FinishLoading();
    EXPECT_EQ(metrics.segments.Value(), kPrompts * kBlocks);
    EXPECT_FALSE(ReadsWhole(*store, kLate));
    EXPECT_TRUE(ReadsWhole(*store, kLate - 1) && ReadsWhole(*store, kPrompts));
  }
}

TEST_P(Loading, ADropHoldsAtOnceAndIsNotDoneBeforeTheLoad) {
  Restart();
  v1::Tombstone drop;
  drop.set_tenant(kDefaultTenant);
  store->Drop(drop);
  EXPECT_EQ(BlocksOf(kLate), 0);
  EXPECT_TRUE(Fails(store->Wipe(After(50ms)), Code::kDeadlineExceeded, "loading"));
  MadeUpWriter(*store, 2).Write(kPrompts, 0);
  Restart();
  EXPECT_EQ(BlocksOf(kLate), 0);
  FinishLoading();
  Must(store->Wipe(Soon()));
  EXPECT_EQ(metrics.segments.Value(), 1);
  for (const std::filesystem::path& region : RegionsUnder(folder.path())) {
    const std::string bytes = (std::ostringstream() << std::ifstream(region).rdbuf()).str();
    EXPECT_EQ(bytes.find(AsText(MadeUpPath(kLate, 0).placement_key)), std::string::npos);
  }
}

TEST_P(Loading, PinsAndTimesToLiveHoldOutOfTurnAndAPinCanBeTakenOff) {
  const std::array<uint64_t, 2> pins = {1, 2};
  BlocksOf(kLate, {.purpose = v1::LookupRequest::PURPOSE_PIN, .pins = std::span(pins).first(1)});
  BlocksOf(kLate - 1, {.purpose = v1::LookupRequest::PURPOSE_PIN, .pins = std::span(pins).last(1)});
  BlocksOf(kLate - 2, {.purpose = v1::LookupRequest::PURPOSE_WRITE, .ttl = 100h});
  Restart();
  Must(store->Release(PatientCaller(), {}, std::span(pins).first(1)));
  Restart();
  time.Advance(48h);
  EXPECT_THAT((std::vector{BlocksOf(kLate), BlocksOf(kLate - 1), BlocksOf(kLate - 2), BlocksOf(kLate - 3)}),
              testing::ElementsAre(0, kBlocks, kBlocks, 0));
  FinishLoading();
  EXPECT_TRUE(Eventually([&] { return metrics.segments.Value() == 2 * kBlocks; }));
}

TEST_P(Loading, WritesMeanwhileKeepInsideTheDiskAndOutlastWhatIsLoadedLater) {
  settings.disk_bytes = 16 * kMiB;
  Restart();
  MadeUpWriter writer(*store, 1, 40'000);
  for (uint64_t prompt = kPrompts; prompt < kPrompts + 400; ++prompt) writer.Write(prompt, 0);
  Must(store->Sync(Soon()));
  FinishLoading();
  EXPECT_LE(metrics.stored_bytes.Value(), metrics.capacity_bytes.Value());
  EXPECT_EQ(metrics.disk_write_failures.Value(), 0);
  EXPECT_TRUE(ReadsWhole(*store, kPrompts + 399));
}

TEST_P(Loading, ATenantWithinItsQuotaDoesNotPayForOneThatHasBorrowedTheWholeDisk) {
  shares = {{kDefaultTenant, 0.1}, {"other", 0.9}};
  MadeUpWriter borrower(*store, 1, 17'000);
  for (uint64_t prompt = kPrompts; metrics.evictions.Value() == 0; ++prompt) borrower.Write(prompt, 0);
  Restart();
  const Caller other = {"other", Soon()};
  std::vector<BlockPath> paths;
  for (uint64_t prompt = 0; prompt < 20; ++prompt) {
    const BlockPath& path = paths.emplace_back(MadeUpPath(prompt, 0));
    const SharedPendingWrite write =
        Must(store->BeginWrite(other, SegmentKey{path, 0, path.anchor, {0, 1, 0, 1}},
                               std::make_shared<const WriteTerms>(WriteTerms{.label = ModelLabel::Of({})})));
    const StoredBlob blob = StoredBlob::Frame({0, 1, 0, 1}, 200'000);
    const std::shared_ptr<Blob> frame = Must(SyncWait(store->Reserve(other, *write, blob)));
    std::ranges::fill(frame->bytes(), 0);
    Must(store->Append(write, blob, frame));
  }
  FinishLoading();
  EXPECT_EQ(store->Resolve(other, paths, nullptr).size(), paths.size());
  EXPECT_LE(metrics.stored_bytes.Value(), metrics.capacity_bytes.Value());
}

class LoadingTwoDrives : public Loading {};
INSTANTIATE_TEST_SUITE_P(Encrypted, LoadingTwoDrives, testing::Values(true));

TEST_P(LoadingTwoDrives, OneThatIsLostMeanwhileCostsOnlyItsShareAndIsErasedWhenItComesBack) {
  constexpr uint64_t kLarge = 2000;
  MadeUpWriter large(*store, 1, 17'000);
  for (uint64_t prompt = kPrompts; prompt < kPrompts + kLarge; ++prompt) large.Write(prompt, 0);
  ASSERT_EQ(metrics.evictions.Value(), 0);
  ASSERT_GT(metrics.stored_bytes.Value(), 0.85 * metrics.capacity_bytes.Value());
  settings.bad_sector_timeout = 200ms;
  Restart();
  const double capacity = metrics.capacity_bytes.Value();
  std::filesystem::rename(settings.data_dirs[1], folder.path() / "away");
  std::ofstream(settings.data_dirs[1]).flush();
  MadeUpWriter small(*store, 1);
  for (uint32_t block = 0; block < 2; ++block) small.Write(kPrompts + kLarge, block);
  ASSERT_TRUE(Eventually([&] { return metrics.capacity_bytes.Value() < capacity; }));
  FinishLoading();
  EXPECT_EQ(metrics.segments.Value(), (kPrompts * kBlocks + kLarge + 2) / 2);

  std::filesystem::remove(settings.data_dirs[1]);
  std::filesystem::rename(folder.path() / "away", settings.data_dirs[1]);
  ASSERT_TRUE(Eventually([&] { return store->Wipe(Soon()).ok(); }));
  EXPECT_TRUE(Eventually([&] { return RegionsUnder(settings.data_dirs[1]).size() <= 1; }));  // That one is open.
}

TEST_P(Loading, AnIndexThatIsMadeAnewMeanwhileKeepsWhatIsNotLoaded) {
  Restart();
  const BlockPath evicted = MadeUpPath(kLate, 0);
  store->Evict(PatientCaller(), store->Resolve(PatientCaller(), {&evicted, 1}, nullptr).at(0).segment);
  // In one step, since RocksDB may be adding files.
  std::filesystem::rename(DriveIn(settings.data_dirs[0]) / "index", folder.path() / "lost-index");
  uint64_t written = 0;
  ASSERT_TRUE(Eventually([&] {
    MadeUpWriter writer(*store, 2);
    for (int count = 0; count < 100; ++count) writer.Write(kPrompts + written++, 0);
    std::ignore = store->Sync(Soon());
    return metrics.recovered_regions.Value() > 0;
  }));
  FinishLoading();
  ASSERT_TRUE(Eventually([&] { return metrics.failed_drives.Value() == 0; }));
  for (uint64_t prompt = 0; prompt < kPrompts; ++prompt)
    ASSERT_EQ(ReadsWhole(*store, prompt), prompt != kLate) << prompt;
}

}  // namespace
}  // namespace kvtrie::test
