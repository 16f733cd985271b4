// One drive: its regions, the reclaiming and wiping of garbage, and encryption.
#include <fcntl.h>

#include <future>

#include "common/base/descriptor.h"
#include "tests/support/all_blobs.h"
#include "tests/support/disk_rig.h"
#include "tests/support/random.h"
#include "tests/support/sanitizers.h"
#include "tests/support/waiting.h"

namespace kvtrie::test {
namespace {

using Disk = DiskRig;

class PlainOrEncrypted : public DiskRig, public testing::WithParamInterface<bool> {
 protected:
  PlainOrEncrypted() {
    if (GetParam()) UseKey();
  }
};

INSTANTIATE_TEST_SUITE_P(Disk, PlainOrEncrypted, testing::Bool());

TEST_P(PlainOrEncrypted, BlobsOfEverySizeComeBackWithOrWithoutTheIndex) {
  const std::vector<uint64_t> sizes = {0, 1, 63, 64, 5000, kMiB - 1, kMiB, kMiB + 1, 3 * kMiB + 77};
  std::unique_ptr<Tier> disk = OpenDisk();
  for (uint32_t entry = 1; entry <= sizes.size(); ++entry) {
    Must(disk->Write({entry, BlobKey::kRecord}, Pattern(300, 99)));
    for (const uint32_t index : {0U, BlobKey::kRecord})
      Must(disk->Write({entry, index}, Pattern(sizes[entry - 1], entry)));
  }
  for (int round = 0; round < 3; ++round) {
    const std::map<BlobKey, uint64_t> listed = AllBlobsOf(*disk);
    ASSERT_EQ(listed.size(), 2 * sizes.size());
    for (const auto& [key, size] : listed) {
      for (const Verify verify : {Verify::kHere, Verify::kByReader})
        EXPECT_TRUE(Holds(*disk, key, Pattern(sizes[key.entry - 1], key.entry), verify)) << size;
    }
    disk.reset();
    if (round == 1) std::filesystem::remove_all(DriveIn(options.folders[0]) / "index");
    disk = OpenDisk();
  }
  EXPECT_EQ(LiesOnDisk(5), !GetParam());
}

TEST_P(PlainOrEncrypted, LargeBlobsThatThePageCacheLacksAreReadWholeAtAnyAlignment) {
  options.bytes = 16 * kGiB;  // So that they share regions.
  const std::unique_ptr<Tier> disk = OpenDisk();
  Random random(1);
  std::vector<Bytes> blobs;
  for (EntryId entry = 1; entry <= 100; ++entry) {
    const uint64_t size = kLargestCachedRead + (entry % 2 == 0 ? 4096 * entry : random.Between<uint64_t>(1, 9000));
    Must(disk->Write({entry, 0}, blobs.emplace_back(random.Many<uint8_t>(size, 0, 255))));
  }
  Must(disk->Flush());
  for (const std::filesystem::path& region : RegionsUnder(folder.path()))
    ASSERT_EQ(posix_fadvise(Descriptor(open(region.c_str(), O_RDONLY | O_CLOEXEC)).get(), 0, 0, POSIX_FADV_DONTNEED),
              0);
  for (EntryId entry = 1; entry <= blobs.size(); ++entry) {
    const Bytes& wanted = blobs[entry - 1];
    const auto shift = random.Between<size_t>(1, 4096);
    Bytes memory(shift + wanted.size() + 1);
    Must(disk->Read({entry, 0}, std::span(memory).subspan(shift, wanted.size()), Verify::kByReader));
    ASSERT_TRUE(std::ranges::equal(std::span(memory).subspan(shift, wanted.size()), wanted)) << entry;
    ASSERT_TRUE(memory[shift - 1] == 0 && memory.back() == 0);
  }
}

TEST_P(PlainOrEncrypted, AnIndexThatMakesRocksDbThrowIsMadeAnew) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer's allocator aborts instead of throwing";
  Must(OpenDisk()->Write({1, 0}, Pattern(5000, 1)));
  OpenDisk();  // It turns the log into a table.
  int tables = 0;
  for (const auto& entry : std::filesystem::directory_iterator(DriveIn(options.folders[0]) / "index")) {
    if (entry.path().extension() != ".sst") continue;
    // The footer's two blocks then lie at offset 0, and have 2^62 bytes.
    const std::string block = '\0' + std::string(8, '\x80') + '\x40';
    std::fstream(entry.path()).seekp(-52, std::ios::end) << block << block;
    ++tables;
  }
  ASSERT_GT(tables, 0);
  EXPECT_TRUE(Holds(*OpenDisk(), {1, 0}, Pattern(5000, 1)));
}

TEST_P(PlainOrEncrypted, DamageIsFoundUnlessItIsLeftToAReaderThatCanTell) {
  const std::unique_ptr<Tier> disk = OpenDisk();
  Bytes bytes = Pattern(100'000, 1);
  Must(disk->Write({1, 0}, bytes));
  const std::filesystem::path region = RegionsUnder(folder.path()).front();
  std::fstream(region, std::ios::in | std::ios::out).seekp(50'000).write("damage", 6);
  EXPECT_TRUE(Fails(disk->Read({1, 0}, bytes), Code::kDamaged, "checksum"));
  EXPECT_EQ(disk->Read({1, 0}, bytes, Verify::kByReader).ok(), !GetParam());
  std::filesystem::resize_file(region, 60'000);
  EXPECT_TRUE(Fails(disk->Read({1, 0}, bytes, Verify::kByReader), Code::kDamaged, "cut short"));
}

// Blobs go in no order, so that each region has both garbage and something to move.
TEST_P(PlainOrEncrypted, ReadersFindEveryBlobWhileTwoWritersChurnItAtItsCapacityInsideItsLimit) {
  options.bytes = 16 * kMiB;
  options.wipe_interval = std::chrono::milliseconds(300);
  constexpr uint64_t kSize = 10'000;
  constexpr EntryId kKept = 50;
  std::unique_ptr<Tier> disk = OpenDisk();
  const uint64_t places = (disk->capacity() / disk->CostOf(kSize) - kKept) / 2;
  std::array<std::vector<EntryId>, 2> held;
  const auto churn = [&](uint32_t writer) {
    Random random(writer);
    held.at(writer).resize(places);
    for (uint64_t turn = 0; turn < 6 * places; ++turn) {
      const EntryId entry = kKept + 1 + 2 * turn + writer;
      Must(disk->Erase(
          std::exchange(held.at(writer)[turn < places ? turn : random.Between<size_t>(0, places - 1)], entry)));
      Must(disk->Write({entry, 0}, Pattern(kSize, entry)));
    }
  };
  for (EntryId entry = 1; entry <= kKept; ++entry) {
    Must(disk->Write({entry, 0}, Pattern(kSize, entry)));
    Must(disk->Write({1'000'000, static_cast<uint32_t>(entry)}, Pattern(3 * kSize, 0)));
  }
  Must(disk->Erase(1'000'000));
  std::array writers = {std::async(std::launch::async, churn, 0), std::async(std::launch::async, churn, 1)};
  for (std::future<void>& writer : writers) {
    while (writer.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
      for (EntryId entry = 1; entry <= kKept; ++entry) ASSERT_TRUE(Holds(*disk, {entry, 0}, Pattern(kSize, entry)));
      ASSERT_LE(BytesUnder(options.folders[0]), options.bytes);
    }
    writer.get();
  }
  EXPECT_GT(metrics.disk_moved_bytes.Value(), options.bytes / 2);
  Must(disk->Flush());
  disk.reset();
  disk = OpenDisk();
  EXPECT_EQ(metrics.recovered_regions.Value(), 0);
  EXPECT_EQ(AllBlobsOf(*disk).size(), kKept + 2 * places);
  for (const auto& [key, size] : AllBlobsOf(*disk)) ASSERT_TRUE(Holds(*disk, key, Pattern(kSize, key.entry)));
}

TEST_F(Disk, BlobsThatGoInTheirOrderAreNeverMoved) {
  options.bytes = 16 * kMiB;
  const std::unique_ptr<Tier> disk = OpenDisk();
  for (const uint64_t size : {uint64_t{10'000}, 3 * kMiB}) {
    const uint64_t places = disk->capacity() / disk->CostOf(size);
    for (EntryId entry = 1; entry <= 5 * places; ++entry) {
      if (entry > places) Must(disk->Erase(entry - places));
      if (entry <= 4 * places) Must(disk->Write({entry, 0}, Bytes(size)));
    }
  }
  EXPECT_EQ(metrics.disk_moved_bytes.Value(), 0);
  EXPECT_TRUE(Eventually([&] { return metrics.disk_bytes.Value() < kMiB && RegionsUnder(folder.path()).size() <= 1; }));
}

TEST_F(Disk, TheSmallRegionsOfManyRestartsAreMerged) {
  options.bytes = 8 * kMiB;
  for (EntryId entry = 1; entry <= 450; ++entry) Must(OpenDisk()->Write({entry, 0}, Pattern(100, entry)));
  const std::unique_ptr<Tier> disk = OpenDisk();
  EXPECT_TRUE(Eventually([&] { return RegionsUnder(folder.path()).size() <= 385; }));
  for (EntryId entry = 1; entry <= 450; ++entry) EXPECT_TRUE(Holds(*disk, {entry, 0}, Pattern(100, entry)));
}

TEST_F(Disk, AWipeTakesWhatWasErasedOrReplacedBeforeARestartTooAndLeavesItsNeighbours) {
  std::unique_ptr<Tier> disk = OpenDisk();
  for (EntryId entry = 1; entry <= 30; ++entry) Must(disk->Write({entry, 0}, Pattern(200 + 1000 * entry, entry)));
  const auto is_erased = [](EntryId entry) { return entry % 4 < 2; };
  for (EntryId entry = 1; entry <= 30; ++entry) {
    if (is_erased(entry)) Must(disk->Erase(entry));
    if (entry != 15) continue;
    disk.reset();
    disk = OpenDisk();
  }
  Must(disk->Write({40, 0}, Pattern(200, 40)));
  Must(disk->Erase(40));
  ASSERT_TRUE(LiesOnDisk(1) && LiesOnDisk(40));
  Must(disk->Wipe(Soon()));
  EXPECT_FALSE(LiesOnDisk(40));
  disk.reset();
  std::filesystem::remove_all(DriveIn(options.folders[0]) / "index");
  disk = OpenDisk();
  for (EntryId entry = 1; entry <= 30; ++entry) {
    EXPECT_EQ(LiesOnDisk(entry), !is_erased(entry)) << entry;
    EXPECT_EQ(Holds(*disk, {entry, 0}, Pattern(200 + 1000 * entry, entry)), !is_erased(entry)) << entry;
  }
}

TEST_F(Disk, GarbageIsWipedWithoutBeingAskedFor) {
  options.wipe_interval = std::chrono::milliseconds(100);
  const std::unique_ptr<Tier> disk = OpenDisk();
  for (const EntryId entry : {1U, 2U}) Must(disk->Write({entry, 0}, Pattern(1000, entry)));
  Must(disk->Erase(1));
  EXPECT_TRUE(Eventually([&] { return !LiesOnDisk(1); }));
  EXPECT_TRUE(LiesOnDisk(2));
}

TEST_F(Disk, AWrongKeyOrNoneOrAnUnwantedOneIsRefusedAndChangesNothing) {
  const auto refused = [this](const char* cause) {
    const auto before = SnapshotOf(options.folders[0]);
    return Fails(OpenDiskTier(options, metrics), Code::kInvalidArgument, cause) &&
           SnapshotOf(options.folders[0]) == before;
  };
  UseKey();
  Must(OpenDisk()->Write({1, 0}, Pattern(1000, 1)));
  UseKey(std::string(64, 'b'));
  EXPECT_TRUE(refused("is not the key of"));
  for (const std::string& text : {std::string(), std::string(63, 'a'), std::string(64, 'g'), std::string(32, '\0')}) {
    UseKey(text);
    EXPECT_TRUE(refused("openssl rand -hex 32"));
  }
  options.key_file.clear();
  EXPECT_TRUE(refused("is encrypted"));
  UseKey("\xEF\xBB\xBF\r\n" + std::string(64, 'A') + "\r\n\r\n");
  EXPECT_TRUE(Holds(*OpenDisk(), {1, 0}, Pattern(1000, 1)));

  options = {{folder.path() / "plain"}, options.bytes, options.memory_bytes};
  OpenDisk();
  UseKey();
  EXPECT_TRUE(refused("is not encrypted"));
}

}  // namespace
}  // namespace kvtrie::test
