// Data folders of format 1, written through RocksDB as that release wrote them.
#include <rocksdb/write_batch.h>
#include <spawn.h>
#include <sys/wait.h>

#include <csignal>

#include "services/storage/disk/format_1.h"
#include "services/storage/disk/rocksdb_support.h"
#include "tests/support/all_blobs.h"
#include "tests/support/damage.h"
#include "tests/support/disk_rig.h"
#include "tests/support/made_up_blocks.h"
#include "tests/support/waiting.h"

namespace kvtrie::test {
namespace {

class Format1Writer {
 public:
  explicit Format1Writer(const std::filesystem::path& data) {
    std::filesystem::create_directories(data);
    std::ofstream(data / "KVTRIE") << "format 1\n";
    rocksdb::Options options = QuietOptions();
    options.create_if_missing = options.enable_blob_files = true;
    options.compression = rocksdb::kNoCompression;
    options.blob_file_size = options.write_buffer_size = 2 * kMiB;
    Must(FromRocksDb(OpenRocksDb(options, data / "kvtrie-rocksdb-1", /*read_only=*/false, db_)));
  }

  void Write(BlobKey key, ByteSpan bytes) {
    const format_1::Stamp stamp = format_1::Stamp::Of(key, bytes);
    Put(KeyOf('b', key), BytesOf(std::span(&stamp, 1)));
    for (uint64_t offset = 0; offset < bytes.size(); offset += kMiB)
      Put(KeyOf('c', key, offset), bytes.subspan(offset).first(std::min(kMiB, bytes.size() - offset)));
  }

  void Erase(BlobKey key) {
    for (const char kind : {'b', 'c'}) Must(FromRocksDb(db_->Delete(NoLog(), KeyOf(kind, key))));
  }

  void Flush() { Must(FromRocksDb(db_->Flush({}))); }

  // All stamps then lie in the first files, apart from their contents.
  void MoveEverything() {
    rocksdb::CompactRangeOptions options;
    options.bottommost_level_compaction = rocksdb::BottommostLevelCompaction::kForceOptimized;
    options.blob_garbage_collection_policy = rocksdb::BlobGarbageCollectionPolicy::kForce;
    options.blob_garbage_collection_age_cutoff = 1;
    Must(FromRocksDb(db_->CompactRange(options, nullptr, nullptr)));
  }

 private:
  static std::string KeyOf(char kind, BlobKey key, uint64_t offset = 0) {
    Bytes bytes = {static_cast<uint8_t>(kind)};
    AppendField(bytes, __builtin_bswap64(key.entry));
    AppendField(bytes, __builtin_bswap32(key.index));
    if (offset > 0) AppendField(bytes, __builtin_bswap64(offset));
    return std::string(AsText(bytes));
  }

  static rocksdb::WriteOptions NoLog() {
    rocksdb::WriteOptions options;
    options.disableWAL = true;
    return options;
  }

  void Put(const std::string& key, ByteSpan value) { Must(FromRocksDb(db_->Put(NoLog(), key, AsText(value)))); }

  std::unique_ptr<rocksdb::DB> db_;
};

// Prompts of one block each. Every seventh has been erased, and every tenth has frames of several pieces.
class Migrating : public DiskRig {
 protected:
  static constexpr uint64_t kPrompts = 100;

  Migrating() {
    {
      const auto store = Must(CacheStore::Open({.data_dirs = options.folders}, metrics));
      for (uint64_t prompt = 0; prompt < kPrompts; ++prompt)
        MadeUpWriter(*store, 2, prompt % 10 == 0 ? kMiB + 4096 : 50'000).Write(prompt, 0);
    }
    const std::unique_ptr<Tier> source = OpenDisk();
    const std::map<BlobKey, uint64_t> blobs = AllBlobsOf(*source);
    Format1Writer old(data);
    for (const auto& [key, size] : blobs) {
      const uint64_t prompt = (key.entry - blobs.begin()->first.entry) / kIdsOfEntry;
      const BlobKey old_key = {key.entry / kIdsOfEntry, key.index};
      Bytes bytes(size);
      Must(source->Read(key, bytes));
      if (key.index == BlobKey::kRecord && prompt % 9 == 0) {
        old.Write(old_key, AsBytes("an earlier value"));
        old.Flush();
      }
      old.Write(old_key, bytes);
      if (prompt == kPrompts / 2 && key.index == BlobKey::kRecord) old.MoveEverything();
      if (IsErased(prompt)) old.Flush(), old.Erase(old_key);
      old_cost += IsErased(prompt) ? 0 : size + 256;
    }
    old.Flush();
  }

  static bool IsErased(uint64_t prompt) { return prompt % 7 == 3; }

  // The prompts that are read whole, after a start that leaves nothing of format 1.
  std::vector<uint64_t> OpenAndRead() {
    const auto store = Must(CacheStore::Open(settings, metrics));
    std::vector<uint64_t> whole;
    for (uint64_t prompt = 0; prompt < kPrompts; ++prompt) {
      if (ReadsWhole(*store, prompt)) whole.push_back(prompt);
    }
    EXPECT_EQ(ContentsOf(data / "KVTRIE"), "format 2\n");
    EXPECT_EQ(std::distance(std::filesystem::directory_iterator(data), {}), 2);
    return whole;
  }

  static std::vector<uint64_t> Kept() {
    std::vector<uint64_t> kept;
    for (uint64_t prompt = 0; prompt < kPrompts; ++prompt) {
      if (!IsErased(prompt)) kept.push_back(prompt);
    }
    return kept;
  }

  const std::filesystem::path data = folder.path() / "old";
  const std::filesystem::path database = data / "kvtrie-rocksdb-1";
  uint64_t old_cost = 0;  // What format 1 charged to 70% of --disk.
  NodeSettings settings = {.data_dirs = {data}, .memory_bytes = 16 * kMiB};
};

TEST_F(Migrating, ItKeepsWhatWasKeptAndNeedsLittleRoom) {
  const uint64_t before = BytesUnder(data);
  uint64_t peak = 0;
  {
    const std::jthread watcher([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) peak = std::max(peak, BytesUnder(data));
    });
    EXPECT_EQ(OpenAndRead(), Kept());
  }
  EXPECT_GT(before, 25 * kMiB);
  EXPECT_LT(peak, before + 6 * kMiB);
  EXPECT_EQ(OpenAndRead(), Kept());
}

TEST_F(Migrating, AFullFolderOpensWhole) {
  settings.disk_bytes = (old_cost / 70 + 1) * 100;
  EXPECT_EQ(OpenAndRead(), Kept());
}

TEST_F(Migrating, ItMayEncryptAndGainDrivesAtOnce) {
  UseKey();
  settings.disk_key = options.key_file;
  settings.data_dirs = {folder.path() / "new", data};
  const Link key = MadeUpPath(1, 0).placement_key;
  ASSERT_TRUE(AnyFileHolds(data, AsText(key)));
  EXPECT_EQ(OpenAndRead(), Kept());
  EXPECT_FALSE(AnyFileHolds(data, AsText(key)));
}

// Each start is killed after one more change to the files than the one before had made.
TEST_F(Migrating, ItSurvivesBeingKilledAgainAndAgain) {
  std::vector<std::string> words = {KVTRIE_PROGRAM, "serve", "--listen",   "127.0.0.1:0",
                                    "--log-level",  "error", "--data-dir", data};
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  Random random(1);
  int kills = 0;
  for (const Deadline deadline = After(std::chrono::minutes(3)); std::filesystem::exists(database); ++kills) {
    ASSERT_FALSE(Passed(deadline));
    const std::vector<std::filesystem::path> before = FilesUnder(database);
    const bool until_a_file_goes = kills % 2 == 1;
    const uint64_t bytes = BytesUnder(data);
    pid_t node = 0;
    ASSERT_EQ(posix_spawn(&node, arguments[0], nullptr, nullptr, arguments.data(), environ), 0);
    while ((until_a_file_goes ? FilesUnder(database) == before : BytesUnder(data) == bytes) &&
           std::filesystem::exists(database) && !Passed(deadline))
      continue;
    std::this_thread::sleep_for(std::chrono::microseconds(random.Between(0, until_a_file_goes ? 1500 : 15'000)));
    kill(node, SIGKILL);
    waitpid(node, nullptr, 0);
  }
  EXPECT_GE(kills, 4);
  EXPECT_EQ(OpenAndRead(), Kept());
}

TEST_F(Migrating, WithoutItsTablesOrAfterAnInterruptedRebuildItKeepsAllThatItsBlobFilesHold) {
  const std::filesystem::path aside = data / "kvtrie-rocksdb-1.damaged-1";
  std::filesystem::rename(database, aside);
  std::filesystem::create_directory(database);
  const std::vector<std::filesystem::path> files = FilesUnder(aside);
  const std::filesystem::path first = *std::ranges::find(files, ".blob", &std::filesystem::path::extension);
  std::filesystem::rename(first, database / first.filename());
  EXPECT_THAT(OpenAndRead(), testing::IsSupersetOf(Kept()));
}

TEST_F(Migrating, ADamagedFileCostsAtMostItsOwnEntries) {
  const std::filesystem::path original = folder.path() / "original";
  std::filesystem::rename(data, original);
  Random random(2);
  for (const Harm harm : kHarms) {
    for (const char* extension : {".blob", ".sst", ""}) {
      std::filesystem::remove_all(data);
      std::filesystem::copy(original, data, std::filesystem::copy_options::recursive);
      std::vector<std::filesystem::path> files = FilesUnder(database);
      std::erase_if(files, [=](const std::filesystem::path& file) { return file.extension() != extension; });
      const std::filesystem::path& file = files[random.Between<size_t>(0, files.size() - 1)];
      SCOPED_TRACE(Concat(file.filename().string(), ' ', static_cast<int>(harm)));
      Inflict(harm, file, random);
      const std::vector<uint64_t> read = OpenAndRead();
      if (file.extension() == ".blob") {
        EXPECT_GE(read.size(), Kept().size() - kPrompts / 2);  // One may hold the stamps of half.
      } else {
        EXPECT_THAT(read, testing::IsSupersetOf(Kept()));
      }
    }
  }
}

}  // namespace
}  // namespace kvtrie::test
