// Damage to the data folder, RocksDB's own files included.
#include <fstream>

#include "services/storage/disk/rocksdb_tier.h"
#include "tests/support/damage.h"
#include "tests/support/stored_prompts.h"

namespace kvtrie::test {
namespace {

class Recovery : public StoredPrompts {
 protected:
  // Frames of a MiB, until the folder has been compacted several times.
  static void Churn(Tier& disk, EntryId first) {
    const Bytes bytes(kMiB, 7);
    for (EntryId entry = first; entry < first + 24; ++entry) {
      static_cast<void>(disk.Write({entry, 0}, bytes));
      static_cast<void>(disk.Flush());
      static_cast<void>(disk.Erase({entry, 0}));
    }
  }
};

class RecoveryFrom : public Recovery, public testing::WithParamInterface<Harm> {};
INSTANTIATE_TEST_SUITE_P(Each, RecoveryFrom, testing::ValuesIn(kHarms));

TEST_P(RecoveryFrom, HarmToAnyOneFileCostsAtMostItsOwnEntriesAndIsLogged) {
  Random random(1);
  for (const std::filesystem::path& file : FilesUnder(data)) {
    if (file.filename() == "KVTRIE" && GetParam() == Harm::kFlipABit) continue;  // It may then name a newer format.
    SCOPED_TRACE(file.filename());
    Restore();
    Inflict(GetParam(), file, random);
    Open();
    const uint64_t kept = Readable();
    EXPECT_GE(kept, file.extension() == ".blob" ? kPrompts - kPromptsAFile : kPrompts);
    // Any rebuild that the reads have called for ends here.
    static_cast<void>(store->Sync(After(std::chrono::minutes(1))));
    Write(kPrompts, 3);
    store.reset();
    if (kept < kPrompts) {
      EXPECT_THAT(log.str(), testing::ContainsRegex("dropping|rebuilding"));
    }
    Open();
    EXPECT_GE(Readable(0, kPrompts + 3), kept + 3);
    EXPECT_THAT(log.str(), testing::Not(testing::HasSubstr("rebuilding")));
  }
}

TEST_P(RecoveryFrom, HarmToEveryFileAtOnceStillLetsTheNodeStartAndStore) {
  Random random(2);
  for (const std::filesystem::path& file : FilesUnder(data)) Inflict(GetParam(), file, random);
  Open();
  Write(kPrompts, 3);
  Open();
  EXPECT_EQ(Readable(kPrompts, 3), 3);
}

TEST_F(Recovery, ABlobFileThatIsCutShortKeepsItsHead) {
  const std::filesystem::path file = Must(BlobFilesIn(database)).begin()->second;
  std::filesystem::resize_file(file, std::filesystem::file_size(file) - 1000);
  Open();
  EXPECT_THAT(Readable(), testing::AllOf(testing::Gt(kPrompts - 8), testing::Lt(kPrompts)));
  EXPECT_THAT(log.str(), testing::HasSubstr("damaged bytes of"));
}

TEST_F(Recovery, AFlippedBitInABlobHeadersHeaderCostsNothing) {
  std::fstream(Must(BlobFilesIn(database)).begin()->second, std::ios::in | std::ios::out).seekp(30 + 9).put(1);
  Open();
  EXPECT_THAT(log.str(), testing::HasSubstr("rebuilding"));
  EXPECT_EQ(Readable(), kPrompts);
}

TEST_F(Recovery, FoldersInPlaceOfFilesAndTheReverseDoNotStopAStart) {
  for (const std::filesystem::path& file : {data / "KVTRIE", database / "LOCK", database / "CURRENT"}) {
    Restore();
    std::filesystem::remove(file);
    std::filesystem::create_directory(file);
    Open();
    Write(kPrompts, 1);
    EXPECT_EQ(Readable(), kPrompts) << file;
  }
  store.reset();
  std::filesystem::remove_all(database);
  std::ofstream(database).flush();
  Open();
  Write(0, 3);
  EXPECT_EQ(Readable(), 3);
}

TEST_F(Recovery, AnOperatorsCopiesAndLinksAreLeftAlone) {
  const std::filesystem::path copy = data / "kvtrie-rocksdb-1.damaged-1.bak";
  std::filesystem::copy(database, copy);
  std::filesystem::remove(database / "CURRENT");
  const uint64_t copied = BytesUnder(copy);
  Open();
  EXPECT_EQ(Readable(), kPrompts);
  store.reset();
  std::filesystem::remove_all(database);
  std::filesystem::create_directory_symlink(copy, database);
  EXPECT_TRUE(Fails(OpenRocksDbTier(data, {64 * kMiB, kMiB}), Code::kInvalidArgument, "is a link"));
  EXPECT_EQ(BytesUnder(copy), copied);
}

TEST_F(Recovery, AFolderThatIsDeletedUnderTheNodeIsMadeAnew) {
  Open();
  // In one step, since a compaction may be adding and deleting files.
  const std::filesystem::path doomed = data.parent_path() / "doomed";
  std::filesystem::rename(data, doomed);
  std::filesystem::remove_all(doomed);
  MadeUpWriter(*store, 2).Write(kPrompts, 0);
  EXPECT_FALSE(store->Sync(After(std::chrono::minutes(1))).ok());
  Write(kPrompts + 1, 3);
  Open();
  EXPECT_EQ(Readable(kPrompts + 1, 3), 3);
}

TEST_F(Recovery, ARebuildThatWasInterruptedIsFinished) {
  std::filesystem::rename(database, data / "kvtrie-rocksdb-1.damaged-1");
  std::filesystem::create_directory(database);
  const std::filesystem::path first = Must(BlobFilesIn(data / "kvtrie-rocksdb-1.damaged-1")).begin()->second;
  std::filesystem::rename(first, database / first.filename());
  Open();
  EXPECT_EQ(Readable(), kPrompts);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(data), {}), 2);
}

TEST_F(Recovery, WhatWasDroppedDoesNotComeBackWithARebuild) {
  Open();
  v1::Tombstone drop;
  drop.set_tenant(kDefaultTenant);
  store->Drop(drop);
  Write(kPrompts, 3);
  store.reset();
  // As if no compaction had deleted them yet.
  for (const auto& [number, file] : Must(BlobFilesIn(original / database.filename())))
    std::filesystem::copy(file, database, std::filesystem::copy_options::skip_existing);
  std::filesystem::remove(database / "CURRENT");
  Open();
  EXPECT_EQ(Readable(), 0);
  EXPECT_EQ(Readable(kPrompts, 3), 3);
  EXPECT_THAT(log.str(), testing::HasSubstr("dropping 160 entries: its model or its tenant was dropped"));
}

TEST_F(Recovery, WritesAfterADropUnderAFastClockOutlastARestart) {
  v1::Tombstones drop;
  drop.add_tombstones()->set_tenant(PatientCaller().tenant);
  const std::chrono::microseconds ahead = WallNow().time_since_epoch() + std::chrono::hours(1);
  Tombstones dropped;
  dropped.Merge(drop, static_cast<EntryId>(ahead.count()));
  {
    const std::unique_ptr<Tier> disk = Must(OpenRocksDbTier(data, {64 * kMiB, 2 * kMiB}));
    Must(disk->Write(CapacityManager::kNodeRecord, AsBytes(dropped.Serialise())));
    Must(disk->Flush());
  }
  Open();
  EXPECT_EQ(Readable(), 0);
  Write(0, 10);
  Open();
  EXPECT_EQ(Readable(), 10);
}

TEST_F(Recovery, AFolderThatOthersCouldReadIsMadePrivate) {
  std::filesystem::permissions(data, std::filesystem::perms::all);
  Open();
  EXPECT_EQ(std::filesystem::status(data).permissions(), std::filesystem::perms::owner_all);
}

TEST_F(Recovery, DamageThatACompactionMeetsIsMendedWithoutARestart) {
  Random random(3);
  for (const char* extension : {".blob", ".sst"}) {
    std::filesystem::remove_all(data);
    log.str("");
    const std::unique_ptr<Tier> disk = Must(OpenRocksDbTier(data, {16 * kMiB, 8 * kMiB}));
    for (EntryId entry = 1; entry <= 120; ++entry) Must(disk->Write({entry, 0}, Bytes(100'000, 1)));
    Must(disk->Flush());
    // A compaction that is under way may have read the files already.
    for (int round = 0; round < 5 && log.str().find("rebuilding") == std::string::npos; ++round) {
      for (const std::filesystem::path& file : FilesUnder(data)) {
        if (file.extension() == extension) Inflict(Harm::kCutShort, file, random);
      }
      for (EntryId entry = 1; entry <= 120; entry += 2) static_cast<void>(disk->Erase({entry, 0}));
      Churn(*disk, 200);
    }
    Must(disk->Write({300, 0}, Bytes(9)));
    Must(disk->Flush());
    const std::map<BlobKey, uint64_t> listed = Must(disk->List());
    EXPECT_THAT(log.str(), testing::HasSubstr("rebuilding"));
    EXPECT_GE(listed.size(), extension == std::string(".sst") ? 61 : 10) << extension;
    for (const auto& [key, size] : listed) {
      Bytes bytes(size);
      EXPECT_TRUE(key.entry % 2 == 0 && disk->Read(key, bytes).ok()) << key.entry;
    }
  }
}

TEST_F(Recovery, AFolderOfANewerFormatIsLeftAloneEvenWithoutItsMarker) {
  std::filesystem::rename(database, data / "kvtrie-rocksdb-2");
  for (const bool marker : {true, false}) {
    if (!marker) std::filesystem::remove(data / "KVTRIE");
    const std::vector<std::filesystem::path> before = FilesUnder(data);
    EXPECT_TRUE(Fails(OpenRocksDbTier(data, {64 * kMiB, kMiB}), Code::kInvalidArgument, "format 2, which is newer"));
    EXPECT_EQ(FilesUnder(data), before);
  }
}

TEST_F(Recovery, SomeoneElsesDatabaseOrNotesAreLeftAlone) {
  std::filesystem::rename(database, data / "rocksdb");
  std::ofstream(data / "KVTRIE") << "Notes on kvtrie\n";
  for (const char* removed : {"nothing", "KVTRIE"}) {
    std::filesystem::remove(data / removed);
    const uint64_t before = BytesUnder(data);
    EXPECT_TRUE(Fails(OpenRocksDbTier(data, {64 * kMiB, kMiB}), Code::kInvalidArgument, "not a kvtrie data folder"));
    EXPECT_EQ(BytesUnder(data), before);
  }
}

}  // namespace
}  // namespace kvtrie::test
