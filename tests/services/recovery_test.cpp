// Damage to the data folder, RocksDB's own files included.
#include <fstream>

#include "services/storage/disk/disk_tier.h"
#include "tests/support/damage.h"
#include "tests/support/stored_prompts.h"
#include "tests/support/waiting.h"

namespace kvtrie::test {
namespace {

using Recovery = StoredPrompts;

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
    EXPECT_GE(kept, file.extension() == ".region" ? kPrompts - kPromptsAFile : kPrompts);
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

TEST_F(Recovery, ARegionThatIsCutShortKeepsItsHead) {
  const std::filesystem::path file = RegionsUnder(data).front();
  std::filesystem::resize_file(file, std::filesystem::file_size(file) - 1000);
  Open();
  EXPECT_THAT(Readable(), testing::AllOf(testing::Gt(kPrompts - 4), testing::Lt(kPrompts)));
  EXPECT_THAT(log.str(), testing::HasSubstr("damaged or unfinished"));
  EXPECT_EQ(metrics.recovered_regions.Value(), 1);
}

TEST_F(Recovery, AFlippedBitInAHeaderCostsOnlyItsEntry) {
  std::fstream(RegionsUnder(data).front(), std::ios::in | std::ios::out).seekp(9).put(1);
  Open();
  EXPECT_EQ(Readable(), kPrompts - 1);
  Must(store->Wipe(After(std::chrono::minutes(1))));
  store.reset();
  std::filesystem::remove_all(drive / "index");
  Open();
  EXPECT_EQ(Readable(), kPrompts - 1);
}

TEST_F(Recovery, AnIndexIsMadeAnewWithoutWritingToARegion) {
  const auto regions = [this] {
    std::map<std::filesystem::path, std::filesystem::file_time_type> written;
    for (const std::filesystem::path& file : RegionsUnder(data)) written[file] = std::filesystem::last_write_time(file);
    return written;
  };
  const auto before = regions();
  std::filesystem::remove_all(drive / "index");
  Open();
  EXPECT_EQ(Readable(), kPrompts);
  EXPECT_EQ(metrics.recovered_regions.Value(), before.size());
  EXPECT_EQ(metrics.recovering_regions.Value(), 0);
  EXPECT_TRUE(regions() == before);
}

TEST_F(Recovery, FoldersInPlaceOfFilesAndTheReverseDoNotStopAStart) {
  for (const std::filesystem::path& file :
       {data / "KVTRIE", drive / "index/LOCK", drive / "index/CURRENT", drive / "999.region"}) {
    Restore();
    std::filesystem::remove(file);
    std::filesystem::create_directory(file);
    Open();
    Write(kPrompts, 1);
    EXPECT_EQ(Readable(), kPrompts) << file;
  }
  for (const std::filesystem::path& replaced : {drive / "index", drive}) {
    store.reset();
    std::filesystem::remove_all(replaced);
    std::ofstream(replaced).flush();
    Open();
    Write(0, 3);
    EXPECT_EQ(Readable(), replaced == drive ? 3 : kPrompts);
  }
}

TEST_F(Recovery, AnOperatorsCopiesAndLinksAreLeftAlone) {
  const std::filesystem::path copy = drive.string() + ".bak";
  std::filesystem::copy(drive, copy, std::filesystem::copy_options::recursive);
  std::filesystem::remove(drive / "index/CURRENT");
  const auto copied = SnapshotOf(copy);
  Open();
  EXPECT_EQ(Readable(), kPrompts);
  store.reset();
  std::filesystem::remove_all(drive);
  std::filesystem::create_directory_symlink(copy, drive);
  EXPECT_TRUE(Fails(CacheStore::Open(settings, metrics), Code::kInvalidArgument, "is a link"));
  EXPECT_TRUE(SnapshotOf(copy) == copied);
}

TEST_F(Recovery, AFolderThatIsDeletedUnderTheNodeIsMadeAnew) {
  Open();
  // In one step, since the node may be adding and deleting files.
  const std::filesystem::path doomed = data.parent_path() / "doomed";
  std::filesystem::rename(data, doomed);
  std::filesystem::remove_all(doomed);
  MadeUpWriter(*store, 2).Write(kPrompts, 0);
  EXPECT_FALSE(store->Sync(After(std::chrono::minutes(1))).ok());
  Write(kPrompts + 1, 3);
  Open();
  EXPECT_EQ(Readable(kPrompts + 1, 3), 3);
}

TEST_F(Recovery, WhatWasDroppedDoesNotComeBackWithARebuild) {
  Open();
  v1::Tombstone drop;
  drop.set_tenant(kDefaultTenant);
  store->Drop(drop);
  Write(kPrompts, 3);
  store.reset();
  // As if they had not been reclaimed yet.
  for (const std::filesystem::path& file : RegionsUnder(original))
    std::filesystem::copy(file, drive, std::filesystem::copy_options::skip_existing);
  std::filesystem::remove(drive / "index/CURRENT");
  Open();
  EXPECT_EQ(Readable(), 0);
  EXPECT_EQ(Readable(kPrompts, 3), 3);
  EXPECT_THAT(log.str(), testing::HasSubstr("dropping 160 entries: its model, its tenant or its salt was dropped"));
}

TEST_F(Recovery, WritesAfterADropUnderAFastClockOutlastARestart) {
  v1::Tombstones drop;
  drop.add_tombstones()->set_tenant(PatientCaller().tenant);
  const std::chrono::microseconds ahead = WallNow().time_since_epoch() + std::chrono::hours(1);
  Tombstones dropped;
  dropped.Merge(drop, kIdsOfEntry * static_cast<EntryId>(ahead.count()));
  {
    const std::unique_ptr<Tier> disk = Must(OpenDiskTier({{data}, 64 * kMiB, 2 * kMiB}, metrics));
    Must(disk->Write(kNodeRecord, AsBytes(dropped.Serialise())));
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

TEST_F(Recovery, AnIndexThatIsDamagedUnderTheNodeIsMadeAnewAndBringsNothingBack) {
  Open();
  const BlockPath evicted = MadeUpPath(0, 0);
  store->Evict(PatientCaller(), store->Resolve(PatientCaller(), {&evicted, 1}, nullptr)[0].segment);
  Random random(3);
  uint64_t prompt = kPrompts;
  ASSERT_TRUE(Eventually([&] {
    for (const std::filesystem::path& file : FilesUnder(drive)) {
      if (file.extension() == ".sst") Inflict(Harm::kScramble, file, random);
    }
    std::ignore = TryWrite(std::exchange(prompt, prompt + 500), 500);
    return metrics.recovered_regions.Value() > 0;
  }));
  EXPECT_TRUE(Eventually([&] { return TryWrite(++prompt, 1).ok(); }));
  EXPECT_EQ(Readable(), kPrompts - 1);
  Open();
  EXPECT_EQ(Readable(), kPrompts - 1);
}

TEST_F(Recovery, AFolderOfANewerFormatIsLeftAloneEvenWithoutItsMarker) {
  std::filesystem::rename(drive, data / "kvtrie-drive-3");
  for (const bool marker : {true, false}) {
    if (!marker) std::filesystem::remove(data / "KVTRIE");
    const std::vector<std::filesystem::path> before = FilesUnder(data);
    EXPECT_TRUE(Fails(CacheStore::Open(settings, metrics), Code::kInvalidArgument, "format 3, which is newer"));
    EXPECT_EQ(FilesUnder(data), before);
  }
}

TEST_F(Recovery, SomeoneElsesDatabaseOrNotesAreLeftAlone) {
  std::filesystem::rename(drive, data / "rocksdb");
  std::ofstream(data / "KVTRIE") << "Notes on kvtrie\n";
  for (const char* removed : {"nothing", "KVTRIE"}) {
    std::filesystem::remove(data / removed);
    const uint64_t before = BytesUnder(data);
    EXPECT_TRUE(Fails(CacheStore::Open(settings, metrics), Code::kInvalidArgument, "not a kvtrie data folder"));
    EXPECT_EQ(BytesUnder(data), before);
  }
}

}  // namespace
}  // namespace kvtrie::test
