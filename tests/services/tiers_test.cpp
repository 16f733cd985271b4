// Blobs in memory and on their way to the disk, and the budgets that hold them.
#include <malloc.h>
#include <sys/resource.h>

#include <deque>
#include <future>
#include <latch>

#include "common/base/limits.h"
#include "services/storage/tiered_store.h"
#include "tests/support/all_blobs.h"
#include "tests/support/checks.h"
#include "tests/support/disk_rig.h"
#include "tests/support/hooked_disk.h"
#include "tests/support/made_up_blocks.h"
#include "tests/support/random.h"
#include "tests/support/sanitizers.h"

namespace kvtrie::test {
namespace {

using namespace std::chrono_literals;

using Tiers = DiskRig;

TEST_F(Tiers, WhatIsHeldBackReachesTheDiskOnlyIfItStays) {
  {
    TieredStore store(kMiB, OpenDisk(), metrics);
    const auto put = [&store](EntryId entry, uint64_t size) {
      store.Defer(entry);
      store.Put({entry, 0}, Must(store.Allocate(size, After(60s))));
      store.Replace({entry, BlobKey::kRecord}, Pattern(10, entry));
    };
    put(1, 1000);
    EXPECT_TRUE(store.Get({1, 0}, 1000, After(60s)).ok());
    store.Erase(1);
    put(2, 1000);
    Must(store.Sync(After(60s)));
    EXPECT_EQ(AllBlobsOf(*store.persistent()).size(), 2);
    put(3, kMiB / 5);
    put(4, kMiB - kMiB / 8);  // It needs the memory of the one before.
    put(5, 1000);
  }
  EXPECT_EQ(metrics.unwritten_bytes.Value(), 1000);
  const std::map<BlobKey, uint64_t> written = AllBlobsOf(*OpenDisk());
  EXPECT_EQ(written.size(), 8);
  EXPECT_EQ(written.begin()->first.entry, 2);
}

TEST_F(Tiers, SyncMakesTheLastValueOfEachRecordOutlastACrash) {
  TieredStore store(kMiB, OpenDisk(), metrics);
  for (uint64_t round = 0; round <= 100; ++round) {
    store.Replace({1, BlobKey::kRecord}, Pattern(300 - round, round));
    store.Replace({2, BlobKey::kRecord}, Pattern(10, round));
    store.Erase(2);
    store.Erase(3);
    store.Replace({3, BlobKey::kRecord}, Pattern(10, round));
  }
  Must(store.Sync(After(60s)));
  EXPECT_EQ(metrics.memory_bytes.Value(), 0);

  // What a crash would leave: the files of a store that is still open.
  const TemporaryFolder copy;
  std::filesystem::copy(options.folders[0], copy.path(), std::filesystem::copy_options::recursive);
  const std::unique_ptr<Tier> disk = Must(OpenDiskTier({{copy.path()}, 256 * kMiB, 8 * kMiB}, metrics));
  EXPECT_EQ(AllBlobsOf(*disk).size(), 2);
  EXPECT_TRUE(Holds(*disk, {1, BlobKey::kRecord}, Pattern(200, 100)));
  EXPECT_TRUE(Holds(*disk, {3, BlobKey::kRecord}, Pattern(10, 100)));
}

TEST_F(Tiers, SyncReportsARefusedWriteOnce) {
  options.bytes = 8 * kMiB;
  TieredStore store(kMiB, OpenDisk(), metrics);
  store.Replace({1, BlobKey::kRecord}, Bytes(9 * kMiB));
  EXPECT_TRUE(Fails(store.Sync(After(60s)), Code::kExhausted, "at its limit"));
  store.Replace({1, BlobKey::kRecord}, Bytes(9));
  EXPECT_TRUE(store.Sync(After(60s)).ok());
}

TEST_F(Tiers, WhileTheDiskHangsPutsAreShedAndReadsAndHandOffsKeepTheirMemory) {
  std::latch release(1);
  std::atomic<bool> hangs = false;
  const auto hang = [&] {
    if (hangs) release.wait();
  };
  NodeSettings settings = {.data_dirs = options.folders, .memory_bytes = 16 * kMiB};
  settings.wrap_disk = [&](std::unique_ptr<Tier> disk) {
    return std::make_unique<HookedDisk>(std::move(disk), [] { return Status(); }, hang);
  };
  const std::unique_ptr<CacheStore> store = Must(CacheStore::Open(settings, metrics));
  constexpr uint32_t kFrame = kMiB / 2;
  MadeUpWriter writer(*store, 1, kFrame);
  for (uint64_t prompt = 0; prompt < 40; ++prompt) writer.Write(prompt, 0);
  Must(store->Sync(After(60s)));

  hangs = true;
  uint64_t prompt = 40;
  while (prompt < 100 && writer.TryWrite(prompt, 0).ok()) ++prompt;
  EXPECT_TRUE(Fails(writer.TryWrite(prompt, 0), Code::kExhausted, "disk is behind"));
  EXPECT_EQ(metrics.shed_writes.Value(), 2);
  EXPECT_THAT(metrics.write_queue_bytes.Value() / metrics.memory_capacity_bytes.Value(),
              testing::DoubleNear(0.45, 0.05));
  MadeUpWriter hand_off(*store, 1, kFrame, {.write_id = 1, .hand_off = true});
  for (uint32_t block = 0; block < 4; ++block) EXPECT_TRUE(hand_off.TryWrite(200, block).ok());
  for (uint64_t old = 0; old < 40; ++old) EXPECT_TRUE(ReadsWhole(*store, old)) << old;
  EXPECT_GT(metrics.disk_reads.Value(), 30);
  release.count_down();
  Must(store->Sync(After(60s)));
  EXPECT_TRUE(writer.TryWrite(prompt, 0).ok());
}

TEST_F(Tiers, WhileAHandOffWaitsNoOtherWriteTakesMemory) {
  TieredStore store(kMiB, nullptr, metrics);
  std::shared_ptr<Blob> held = Must(store.Allocate(600'000, Clock::now()));
  auto hand_off = std::async(std::launch::async, [&] { return store.Allocate(900'000, After(60s), true).status(); });
  for (const Deadline deadline = After(30s); store.Allocate(1, Clock::now()).ok();) ASSERT_FALSE(Passed(deadline));
  held.reset();
  EXPECT_TRUE(hand_off.get().ok());
  EXPECT_TRUE(store.Allocate(1, Clock::now()).ok());
}

// Blobs that come and go at random inside a budget, each filled with a byte of its own.
class BlobChurn {
 public:
  explicit BlobChurn(TieredStore& store) : store_(&store) {}

  void Write(uint64_t total, uint64_t smallest, uint64_t largest) {
    for (uint64_t written = 0; written < total;) {
      const uint64_t size = random_.Between(smallest, largest);
      while (store_->budget().used() + size + Blob::kOverheadBytes > store_->budget().limit()) DropOne();
      const auto& blob = blobs_.emplace_back(Must(store_->Allocate(size, Clock::now())));
      std::memset(blob->bytes().data(), MarkOf(*blob), size);
      written += size;
    }
  }

 private:
  static uint8_t MarkOf(const Blob& blob) { return static_cast<uint8_t>(blob.bytes().size() % 255 + 1); }

  // One of the older ones.
  void DropOne() {
    std::swap(blobs_.front(), blobs_[random_.Between<size_t>(0, blobs_.size() / 4)]);
    const ByteSpan bytes = blobs_.front()->bytes();
    if (bytes[0] != MarkOf(*blobs_.front()) || std::memcmp(bytes.data(), &bytes[1], bytes.size() - 1) != 0) {
      throw std::runtime_error("a blob has changed");
    }
    blobs_.pop_front();
  }

  TieredStore* store_;
  Random random_{1};
  std::deque<std::shared_ptr<Blob>> blobs_;
};

TEST_F(Tiers, ResidentMemoryStaysNearTheBudgetAsTheSizesOfBlobsChange) {
  if (kSanitized) GTEST_SKIP();
  constexpr uint64_t kBudget = 64 * kMiB;
  const uint64_t before = ResidentBytes();
  TieredStore store(kBudget, nullptr, metrics);
  BlobChurn churn(store);
  for (const uint64_t largest : {4 * kMiB, kMiB / 128, kMiB / 16, 8 * kMiB, kMiB / 32, kMiB}) {
    for (int step = 0; step < 16; ++step) {
      churn.Write(kBudget / 8, largest / 4, largest);
      // Small blobs that have yet to go keep their neighbours' pages resident.
      ASSERT_LE(ResidentBytes(), before + kBudget + kBudget / 3) << largest << ", step " << step;
    }
    // The share of --memory that a node leaves outside the budget.
    ASSERT_LE(ResidentBytes(), before + kBudget + kBudget / 7) << largest;
  }
}

TEST_F(Tiers, ResidentMemoryStaysNearTheBudgetHoweverOftenItIsReused) {
  if (kSanitized) GTEST_SKIP();
  prometheus::Gauge used;
  MemoryBudget budget(4 * kMiB, used);
  BlobMemory memory(budget);
  Random random(1);
  std::vector<std::unique_ptr<Blob>> blobs;
  const uint64_t before = ResidentBytes();
  for (int step = 0; step < 20'000; ++step) {
    const auto size = random.Between<size_t>(2000, 60'000);
    while (!budget.Take(size + Blob::kOverheadBytes, Deadline()))
      blobs.erase(blobs.begin() + random.Between<ptrdiff_t>(0, std::ssize(blobs) - 1));
    std::ranges::fill(blobs.emplace_back(std::make_unique<Blob>(size, memory))->bytes(), 1);
  }
  EXPECT_LE(ResidentBytes(), before + budget.limit() * 3 / 2);
}

TEST_F(Tiers, AFullMemoryIsReusedWithoutPageFaults) {
  if (kSanitized) GTEST_SKIP();
  const auto faults = [] {
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_minflt;
  };
  TieredStore store(16 * kMiB, nullptr, metrics);
  BlobChurn churn(store);
  churn.Write(16 * kMiB, kMiB, kMiB);
  const int64_t before = faults();
  churn.Write(128 * kMiB, kMiB, kMiB);
  EXPECT_LT(faults() - before, 64);
}

class TinyBlocks : public Tiers {
 protected:
  TinyBlocks() { mallopt(M_ARENA_MAX, 1); }  // NOLINT(concurrency-mt-unsafe): as in `kvtrie serve`, before any thread.

  // They fill the node within the first quarter.
  void ExpectMemoryToLevelOff(const NodeSettings& settings, uint64_t blocks) {
    if (kSanitized) GTEST_SKIP();
    const uint64_t before = ResidentBytes();
    const std::unique_ptr<CacheStore> store = Must(CacheStore::Open(settings, metrics));
    MadeUpWriter writer(*store, 1);
    std::array<uint64_t, 4> peaks{};
    for (uint64_t prompt = 0; prompt < blocks; ++prompt) {
      writer.Write(prompt, 0);
      uint64_t& peak = peaks.at(prompt * peaks.size() / blocks);
      if (prompt % 1000 == 0) peak = std::max(peak, ResidentBytes());
    }
    EXPECT_LE(std::ranges::max(peaks), before + settings.memory_bytes);
    EXPECT_LE(peaks[3], std::max(peaks[1], peaks[2]) + settings.memory_bytes / 16);
    EXPECT_GT(metrics.evictions.Value(), static_cast<double>(blocks) * 0.75);
    const std::vector paths = {MadeUpPath(0, 0), MadeUpPath(blocks - 1, 0)};
    const LookupAnswer answer = Must(store->Lookup(PatientCaller(), paths, {}));
    EXPECT_EQ(answer.matches[0].end, 0);
    EXPECT_EQ(answer.matches[1].end, kBlockTokens);
  }
};

TEST_F(TinyBlocks, MillionsLevelOffInsideMemory) { ExpectMemoryToLevelOff({.memory_bytes = 16 * kMiB}, 2'000'000); }

TEST_F(TinyBlocks, SoDoesTheIndexOfADiskThatHasRoomForAll) {
  ExpectMemoryToLevelOff({.data_dirs = {folder.path()}, .memory_bytes = 32 * kMiB}, 160'000);
}

}  // namespace
}  // namespace kvtrie::test
