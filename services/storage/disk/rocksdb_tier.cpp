#include "services/storage/disk/rocksdb_tier.h"

#include <absl/container/btree_set.h>
#include <rocksdb/write_batch.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <shared_mutex>
#include <thread>

#include "common/base/deadline.h"
#include "services/storage/disk/blob_file.h"
#include "services/storage/disk/direct_read.h"
#include "services/storage/disk/rebuild.h"
#include "services/storage/disk/rows.h"

namespace kvtrie {
namespace {

// Shares of the folder's limit, in percent. Live blobs take up to the first. Garbage piles up to the second, and is
// then collected down to the third. The rest is room for the blobs that a collection moves.
constexpr uint64_t kLiveShare = 70;
constexpr uint64_t kCollectAboveShare = 85;
constexpr uint64_t kCollectedShare = 78;

// Two keys and a blob header, in a table file and in a blob file, and once more while they are compacted.
constexpr uint64_t kBlobOverheadBytes = 256;

// RocksDB resumes by itself once a full file system has room, so it gets this long before it is opened anew.
constexpr auto kTimeToResume = std::chrono::seconds(10);

// Reads miss while it is opened anew, so attempts that do not help grow rarer.
constexpr Clock::duration kShortestReopenPause = std::chrono::seconds(1);
constexpr Clock::duration kLongestReopenPause = std::chrono::minutes(10);

Status Closed() { return Error(Code::kExhausted, "the data folder is being mended"); }

// A reader deletes nothing as it lets go, and RocksDB would look for such files only after its next compaction.
bool DeleteUnusedFiles(rocksdb::DB& db) {
#if ROCKSDB_MAJOR >= 9
  return db.DisableFileDeletions().ok() && db.EnableFileDeletions().ok();
#else
  return db.DisableFileDeletions().ok() && db.EnableFileDeletions(/*force=*/false).ok();
#endif
}

class RocksDbTier final : public Tier {
 public:
  RocksDbTier(DataFolder folder, RocksDbLimits limits)
      : folder_(std::move(folder)),
        env_(rocksdb::NewCompositeEnv(MakeDirectReadFileSystem(limits.bad_sector_timeout))),
        options_(OptionsFor(limits, *env_)),
        limit_(limits.folder_bytes),
        bad_sector_timeout_(limits.bad_sector_timeout),
        reader_timeout_(limits.reader_timeout) {}

  Status Start() {
    Result<OpenedDatabase> database = OpenOrRebuild([](EntryId /*entry*/) { return true; });
    KVTRIE_RETURN_IF_ERROR(database.status());
    for (const auto& [key, size] : database->sizes) entries_.insert(entries_.end(), key.entry);
    db_ = std::move(database->db);
    first_listing_ = std::move(database->sizes);
    used_ = FolderBytes();
    return {};
  }

  [[nodiscard]] uint64_t capacity() const override { return Share(kLiveShare); }
  [[nodiscard]] uint64_t overhead_bytes() const override { return kBlobOverheadBytes; }
  [[nodiscard]] uint64_t MeasureBytes() const override { return FolderBytes(); }

  [[nodiscard]] Result<std::map<BlobKey, uint64_t>> List() const override {
    const std::scoped_lock lock(mutex_);
    if (!first_listing_.empty() && !changed_) return std::exchange(first_listing_, {});
    return db_ ? ListBlobs(*db_) : Closed();
  }

  Status Read(BlobKey key, std::span<uint8_t> out, Verify verify) const override {
    const std::shared_lock lock(mutex_);
    if (!db_) return Closed();
    for (uint64_t piece = 0; piece * PieceBytes(key) < out.size(); ++piece)
      KVTRIE_RETURN_IF_ERROR(ReadRow(PieceKey(key, piece), PieceOf(out, key, piece)));
    if (verify == Verify::kByReader) return {};
    std::string blob_header;
    KVTRIE_RETURN_IF_ERROR(NoteDamage(Checked(db_->Get({}, BlobHeaderKey(key), &blob_header))));
    return blob_header == BlobHeaderOf(key, out) ? Status() : Damaged("a blob on disk does not match its checksum");
  }

  Status Write(BlobKey key, ByteSpan bytes) override {
    changed_ = true;
    entries_.insert(key.entry);
    return db_ ? NoteFailure(WriteRows(key, bytes)) : Closed();
  }

  Status Erase(BlobKey key) override {
    changed_ = true;
    entries_.erase(key.entry);
    if (!db_) return Closed();
    std::string blob_header;
    const Status found = NoteDamage(Checked(db_->Get({}, BlobHeaderKey(key), &blob_header)));
    if (found.code() == Code::kNotFound) return {};
    condemned_.emplace_back(key, CountPieces(key, found.ok() ? SizeInBlobHeader(blob_header) : kMaxFrameBytes));
    return NoteFailure(EraseCondemned());
  }

  Status Flush() override {
    Status status = NoteDamage(db_ ? FlushRows() : Closed());
    failed_ = failed_ || !status.ok();
    if (failed_ && !damaged_ && !FileSystemHasRoom()) reopen_at_ = After(kTimeToResume);
    if (!failed_ && !damaged_) {
      reopen_pause_ = kShortestReopenPause;
    } else if (Passed(reopen_at_)) {
      Reopen();
      reopen_at_ = After(std::exchange(reopen_pause_, std::min(2 * reopen_pause_, kLongestReopenPause)));
    }
    return status.ok() && !db_ ? Closed() : status;
  }

 private:
  [[nodiscard]] uint64_t Share(uint64_t percent) const { return limit_ / 100 * percent; }

  // RocksDB takes no write after it has met damage, and a compaction is sure to meet what a read has.
  Status NoteDamage(Status status) const {
    if (status.code() == Code::kDamaged) damaged_ = true;
    return status;
  }

  Status NoteFailure(Status status) {
    failed_ = status.code() == Code::kUnavailable;
    return NoteDamage(std::move(status));
  }

  [[nodiscard]] bool FileSystemHasRoom() const {
    std::error_code error;
    return std::filesystem::space(folder_.path(), error).available >= 2 * options_.write_buffer_size;
  }

  Result<OpenedDatabase> OpenOrRebuild(const std::function<bool(EntryId)>& wanted) {
    Result<OpenedDatabase> database = Damaged("RocksDB has met a damaged or missing file");
    const Result<std::vector<std::filesystem::path>> set_aside = folder_.SetAside();
    KVTRIE_RETURN_IF_ERROR(set_aside.status());
    if (!set_aside->empty()) {
      database = Damaged("an earlier rebuild was interrupted");
    } else if (!damaged_) {
      database = OpenDatabase(options_, folder_.database());
    }
    if (database.status().code() != Code::kDamaged) return database;
    spdlog::error("rebuilding {} from its blob files: {}", folder_.database().string(), database.status().message());
    return RebuildDatabase(options_, folder_, bad_sector_timeout_, wanted);
  }

  // What was still in the write buffers is lost, erasures too, so those are made again.
  void Reopen() {
    std::unique_lock lock(mutex_);
    std::unique_ptr<rocksdb::DB> old = std::move(db_);
    lock.unlock();
    old.reset();
    Result<OpenedDatabase> database = OpenOrRebuild([this](EntryId entry) { return entries_.contains(entry); });
    if (!database.ok()) {
      spdlog::error("cannot open the data folder again: {}", database.status().message());
      return;
    }
    condemned_.clear();
    for (const auto& [key, size] : database->sizes) {
      if (!entries_.contains(key.entry)) condemned_.emplace_back(key, CountPieces(key, size));
    }
    used_ = FolderBytes();
    failed_ = damaged_ = false;
    lock.lock();
    db_ = std::move(database->db);
  }

  Status ReadRow(const std::string& row, std::span<uint8_t> out) const {
    const DirectRead direct(row.size(), out);
    rocksdb::PinnableSlice value;
    const rocksdb::Status status = db_->Get({}, db_->DefaultColumnFamily(), row, &value);
    if (direct.done()) return {};
    KVTRIE_RETURN_IF_ERROR(NoteDamage(Checked(status)));
    if (value.size() != out.size()) return Damaged("a blob on disk has the wrong size");
    std::ranges::copy(AsBytes(value.ToStringView()), out.begin());
    return {};
  }

  // The blob header goes with the first piece, so that Erase finds whatever a crash leaves.
  Status WriteRows(BlobKey key, ByteSpan bytes) {
    KVTRIE_RETURN_IF_ERROR(EraseCondemned());
    KVTRIE_RETURN_IF_ERROR(MakeRoom(bytes.size() + kBlobOverheadBytes));
    rocksdb::WriteBatch batch(PieceOf(bytes, key, 0).size() + kBlobOverheadBytes);
    KVTRIE_RETURN_IF_ERROR(Checked(batch.Put(BlobHeaderKey(key), BlobHeaderOf(key, bytes))));
    for (uint64_t piece = 0; piece < CountPieces(key, bytes.size()); ++piece) {
      KVTRIE_RETURN_IF_ERROR(Checked(batch.Put(PieceKey(key, piece), AsText(PieceOf(bytes, key, piece)))));
      KVTRIE_RETURN_IF_ERROR(Apply(*db_, batch));
      batch.Clear();
    }
    return {};
  }

  Status EraseCondemned() {
    for (; !condemned_.empty(); condemned_.pop_front()) {
      KVTRIE_RETURN_IF_ERROR(EraseRows(*db_, condemned_.front().first, condemned_.front().second));
      used_ += kBlobOverheadBytes;
    }
    return {};
  }

  // A folder that was filled under a larger limit shrinks here, once its user has erased enough.
  Status FlushRows() {
    KVTRIE_RETURN_IF_ERROR(EraseCondemned());
    return used_ > limit_ ? CollectGarbage(0) : Checked(db_->Flush({}));
  }

  [[nodiscard]] uint64_t FolderBytes() const {
    uint64_t total = 0;
    std::error_code error;
    for (const auto& file : std::filesystem::directory_iterator(folder_.database(), error)) {
      const uint64_t size = file.file_size(error);
      total += error ? 0 : size;
    }
    return total;
  }

  Status MakeRoom(uint64_t incoming) {
    if (used_ + incoming > Share(kCollectAboveShare)) {
      KVTRIE_RETURN_IF_ERROR(CollectGarbage(incoming));
      if (used_ + incoming > limit_) return Error(Code::kExhausted, "the data folder is at its limit");
    }
    used_ += incoming;
    return {};
  }

  // A compaction frees the blob files that hold only garbage, and moves what is live out of the oldest ones.
  Status CollectGarbage(uint64_t incoming) {
    constexpr int kMaxRounds = 64;
    KVTRIE_RETURN_IF_ERROR(Checked(db_->Flush({})));
    rocksdb::CompactRangeOptions options;
    options.bottommost_level_compaction = rocksdb::BottommostLevelCompaction::kForceOptimized;
    options.blob_garbage_collection_policy = rocksdb::BlobGarbageCollectionPolicy::kDisable;
    bool patient = true;  // A stray file never goes, and costs one wait only.
    for (int round = 0; round < kMaxRounds; ++round) {
      KVTRIE_RETURN_IF_ERROR(Checked(db_->CompactRange(options, nullptr, nullptr)));
      patient = patient && AwaitDeletions();
      used_ = FolderBytes();
      options.blob_garbage_collection_policy = rocksdb::BlobGarbageCollectionPolicy::kForce;
      options.blob_garbage_collection_age_cutoff = ShareOfFilesToMove();
      if (used_ + incoming <= Share(kCollectedShare) || options.blob_garbage_collection_age_cutoff == 0) break;
    }
    return {};
  }

  // A file whose blobs were moved stays until its last reader lets go, and moving more would only fill the folder.
  [[nodiscard]] bool AwaitDeletions() const {
    for (const Deadline deadline = After(reader_timeout_); HasObsoleteFiles();) {
      if (Passed(deadline)) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
      if (!DeleteUnusedFiles(*db_)) return false;
    }
    return true;
  }

  [[nodiscard]] bool HasObsoleteFiles() const {
    rocksdb::ColumnFamilyMetaData family;
    db_->GetColumnFamilyMetaData(&family);
    const auto files = BlobFilesIn(folder_.database());
    return files.ok() && files->size() > family.blob_files.size();
  }

  // The oldest blob files whose live bytes fit in half of the free room, and at least one. Zero with no garbage.
  [[nodiscard]] double ShareOfFilesToMove() const {
    rocksdb::ColumnFamilyMetaData family;
    db_->GetColumnFamilyMetaData(&family);
    const std::vector<rocksdb::BlobMetaData>& files = family.blob_files;
    if (std::ranges::none_of(files, [](const auto& file) { return file.garbage_blob_bytes > 0; })) return 0;
    const uint64_t room = (limit_ - std::min(used_, limit_)) / 2;
    size_t count = 0;
    for (uint64_t live = 0; count < files.size(); ++count) {
      live += files[count].total_blob_bytes - files[count].garbage_blob_bytes;
      if (live > room && count > 0) break;
    }
    // RocksDB rounds the count down.
    return std::min(1.0, (static_cast<double>(count) + 0.5) / static_cast<double>(files.size()));
  }

  DataFolder folder_;
  std::unique_ptr<rocksdb::Env> env_;
  const rocksdb::Options options_;
  const uint64_t limit_;
  const Clock::duration bad_sector_timeout_;
  const Clock::duration reader_timeout_;

  mutable std::shared_mutex mutex_;  // Readers hold it while they use db_, which only the writer replaces.
  std::unique_ptr<rocksdb::DB> db_;  // Null while it is being opened anew.
  mutable std::map<BlobKey, uint64_t> first_listing_;  // What opening found, which saves a second pass.
  std::atomic<bool> changed_ = false;
  mutable std::atomic<bool> damaged_ = false;

  // The rest is the writer's own.
  uint64_t used_ = 0;                 // The folder as last measured, and everything written since.
  absl::btree_set<EntryId> entries_;  // That have been written and not erased.
  bool failed_ = false;
  Deadline reopen_at_;
  Clock::duration reopen_pause_ = kShortestReopenPause;

  // Blobs and their counts of pieces that a full file system has not let go of yet. Forgotten, they would fill the
  // folder for good.
  std::deque<std::pair<BlobKey, uint64_t>> condemned_;
};

}  // namespace

Result<std::unique_ptr<Tier>> OpenRocksDbTier(const std::filesystem::path& path, RocksDbLimits limits) {
  Result<DataFolder> folder = DataFolder::Open(path);
  KVTRIE_RETURN_IF_ERROR(folder.status());
  auto tier = std::make_unique<RocksDbTier>(*std::move(folder), limits);
  const Status status = tier->Start();
  if (status.ok()) return {std::move(tier)};
  return Error(status.code() == Code::kUnavailable ? status.code() : Code::kInvalidArgument,
               "cannot open the data folder ", path, ": ", status.message());
}

}  // namespace kvtrie
