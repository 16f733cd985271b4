// Blobs in memory and on disk, and the budgets that hold them.
#include <malloc.h>
#include <poll.h>
#include <sys/resource.h>

#include <csignal>
#include <deque>
#include <fstream>
#include <future>

#include "common/base/limits.h"
#include "services/storage/disk/rocksdb_tier.h"
#include "services/storage/tiered_store.h"
#include "tests/support/checks.h"
#include "tests/support/folder.h"
#include "tests/support/made_up_blocks.h"
#include "tests/support/random.h"
#include "tests/support/sanitizers.h"

namespace kvtrie::test {
namespace {

using namespace std::chrono_literals;

class Tiers : public testing::Test {
 protected:
  std::unique_ptr<Tier> OpenDisk() { return Must(OpenRocksDbTier(folder.path(), {256 * kMiB, 8 * kMiB})); }

  // No two places in it are alike, nor two seeds.
  static Bytes Pattern(uint64_t size, uint64_t seed) {
    Bytes bytes(size + sizeof(uint64_t));
    for (uint64_t offset = 0; offset < size; offset += 64) {
      const uint64_t word = seed << 40 | offset;
      std::memcpy(&bytes[offset], &word, sizeof(word));
    }
    bytes.resize(size);
    return bytes;
  }

  static bool Holds(const Tier& disk, BlobKey key, const Bytes& wanted, Verify verify = Verify::kHere) {
    Bytes read(wanted.size());
    return disk.Read(key, read, verify).ok() && read == wanted;
  }

  std::filesystem::path OnlyBlobFile() {
    for (const auto& entry : std::filesystem::directory_iterator(folder.path() / "kvtrie-rocksdb-1")) {
      if (entry.path().extension() == ".blob") return entry.path();
    }
    throw std::runtime_error("there is no blob file");
  }

  TemporaryFolder folder;
  prometheus::Registry registry;
  NodeMetrics metrics{registry};
};

TEST_F(Tiers, BlobsOfEverySizeComeBackFromWriteBuffersAndFromFiles) {
  const std::vector<uint64_t> sizes = {0, 1, 63, 64, 5000, kMiB - 1, kMiB, kMiB + 1, 3 * kMiB + 77};
  const std::unique_ptr<Tier> disk = OpenDisk();
  for (uint32_t index = 0; index < sizes.size(); ++index) {
    Must(disk->Write({1, index}, Pattern(sizes[index], index)));
    EXPECT_TRUE(Holds(*disk, {1, index}, Pattern(sizes[index], index))) << sizes[index];
  }
  Must(disk->Flush());
  for (uint32_t index = 0; index < sizes.size(); ++index) {
    EXPECT_TRUE(Holds(*disk, {1, index}, Pattern(sizes[index], index))) << sizes[index];
    EXPECT_TRUE(Holds(*disk, {1, index}, Pattern(sizes[index], index), Verify::kByReader)) << sizes[index];
    EXPECT_EQ(Must(disk->List()).at({1, index}), sizes[index]);
  }
}

TEST_F(Tiers, ErasedBlobsOfManyPiecesLeaveTheirRoom) {
  const std::unique_ptr<Tier> disk = Must(OpenRocksDbTier(folder.path(), {16 * kMiB, 8 * kMiB}));
  const Bytes bytes = Pattern(3 * kMiB, 1);
  for (EntryId entry = 1; entry <= 12; ++entry) {
    Must(disk->Write({entry, 0}, bytes));
    Must(disk->Flush());
    Must(disk->Erase({entry, 0}));
  }
  EXPECT_TRUE(Must(disk->List()).empty());
  EXPECT_LE(disk->MeasureBytes(), 16 * kMiB);
}

TEST_F(Tiers, AReaderThatStallsInOldFilesDoesNotPushTheFolderPastItsLimit) {
  constexpr uint64_t kLimit = 16 * kMiB;
  constexpr EntryId kKept = 40;
  const std::unique_ptr<Tier> disk =
      Must(OpenRocksDbTier(folder.path(), {.folder_bytes = kLimit, .memory_bytes = 8 * kMiB, .reader_timeout = 60s}));
  const Bytes bytes = Pattern(kMiB / 4, 1);
  Must(disk->Write({1, 0}, bytes));
  const auto former = std::signal(SIGUSR1, [](int /*signal*/) { poll(nullptr, 0, 100); });
  uint64_t peak = 0;
  {
    std::atomic<int> reads_since_stall = 0;
    std::jthread reader([&](const std::stop_token& stop) {
      for (Bytes read(bytes.size()); !stop.stop_requested(); ++reads_since_stall) Must(disk->Read({1, 0}, read));
    });
    const std::jthread watcher([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(1ms)) {
        peak = std::max(peak, BytesUnder(folder.path()));
        if (reads_since_stall < 3) continue;
        pthread_kill(reader.native_handle(), SIGUSR1);
        reads_since_stall = 0;
      }
    });
    // Blobs go in no order, so that each file has both garbage and something to move.
    std::vector<EntryId> kept(kKept);
    std::mt19937 random(1);
    for (EntryId entry = 2; entry < 3 * kKept; ++entry) {
      const EntryId replaced = std::exchange(kept[entry < kKept + 2 ? entry - 2 : random() % kKept], entry);
      if (replaced != 0) Must(disk->Erase({replaced, 0}));
      Must(disk->Write({entry, 0}, bytes));
    }
  }
  std::ignore = std::signal(SIGUSR1, former);
  EXPECT_LE(peak, kLimit);
}

TEST_F(Tiers, DamageOnDiskIsFoundUnlessItIsLeftToTheReader) {
  const std::unique_ptr<Tier> disk = OpenDisk();
  Bytes bytes = Pattern(100'000, 1);
  Must(disk->Write({1, 0}, bytes));
  Must(disk->Flush());
  std::fstream(OnlyBlobFile(), std::ios::in | std::ios::out).seekp(50'000).write("damage", 6);
  EXPECT_TRUE(Fails(disk->Read({1, 0}, bytes), Code::kDamaged, "checksum"));
  // RocksDB's own path would refuse it.
  EXPECT_TRUE(disk->Read({1, 0}, bytes, Verify::kByReader).ok());
  EXPECT_THAT(std::string(AsText(bytes)), testing::HasSubstr("damage"));
  std::filesystem::resize_file(OnlyBlobFile(), 60'000);
  EXPECT_TRUE(Fails(disk->Read({1, 0}, bytes, Verify::kByReader), Code::kDamaged, "cut short"));
}

TEST_F(Tiers, WhatIsHeldBackReachesTheDiskOnlyIfItStays) {
  {
    TieredStore store(kMiB, OpenDisk(), metrics);
    const auto put = [&store](EntryId entry, uint64_t size) {
      store.Defer(entry);
      store.Put({entry, 0}, Must(store.Allocate(size, After(60s))));
      store.PutRecord({entry, BlobKey::kRecord}, Pattern(10, entry));
    };
    put(1, 1000);
    EXPECT_TRUE(store.Get({1, 0}, 1000, After(60s)).ok());
    store.Erase({1, BlobKey::kRecord});
    store.Erase({1, 0});
    put(2, 1000);
    Must(store.Sync(After(60s)));
    EXPECT_EQ(Must(store.persistent()->List()).size(), 2);
    put(3, kMiB / 5);
    put(4, kMiB - kMiB / 8);  // It needs the memory of the one before.
    put(5, 1000);
  }
  EXPECT_EQ(metrics.unwritten_bytes.Value(), 1000);
  const std::map<BlobKey, uint64_t> written = Must(OpenDisk()->List());
  EXPECT_EQ(written.size(), 8);
  EXPECT_EQ(written.begin()->first.entry, 2);
}

TEST_F(Tiers, SyncMakesTheLastValueOfEachRecordOutlastACrash) {
  TieredStore store(kMiB, OpenDisk(), metrics);
  for (uint64_t round = 0; round <= 100; ++round) {
    store.PutRecord({1, BlobKey::kRecord}, Pattern(300 - round, round));
    store.PutRecord({2, BlobKey::kRecord}, Pattern(10, round));
    store.Erase({2, BlobKey::kRecord});
    store.Erase({3, BlobKey::kRecord});
    store.PutRecord({3, BlobKey::kRecord}, Pattern(10, round));
  }
  Must(store.Sync(After(60s)));
  EXPECT_EQ(metrics.memory_bytes.Value(), 0);

  // What a crash would leave: the files of a store that is still open.
  const TemporaryFolder copy;
  std::filesystem::copy(folder.path(), copy.path(), std::filesystem::copy_options::recursive);
  const std::unique_ptr<Tier> disk = Must(OpenRocksDbTier(copy.path(), {256 * kMiB, 8 * kMiB}));
  EXPECT_EQ(Must(disk->List()).size(), 2);
  EXPECT_TRUE(Holds(*disk, {1, BlobKey::kRecord}, Pattern(200, 100)));
  EXPECT_TRUE(Holds(*disk, {3, BlobKey::kRecord}, Pattern(10, 100)));
}

TEST_F(Tiers, SyncReportsARefusedWriteOnce) {
  TieredStore store(kMiB, Must(OpenRocksDbTier(folder.path(), {8 * kMiB, kMiB})), metrics);
  store.PutRecord({1, BlobKey::kRecord}, Bytes(9 * kMiB));
  EXPECT_TRUE(Fails(store.Sync(After(60s)), Code::kExhausted, "at its limit"));
  store.PutRecord({1, BlobKey::kRecord}, Bytes(9));
  EXPECT_TRUE(store.Sync(After(60s)).ok());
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
  ExpectMemoryToLevelOff({.data_dir = folder.path(), .memory_bytes = 32 * kMiB}, 80'000);
}

}  // namespace
}  // namespace kvtrie::test
