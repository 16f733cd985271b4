#pragma once

#include <absl/container/btree_set.h>

#include <atomic>
#include <condition_variable>
#include <shared_mutex>
#include <thread>

#include "common/base/mutex.h"
#include "services/storage/disk/recovery.h"
#include "services/storage/tier.h"

namespace kvtrie {

struct DriveOptions {
  RegionFolder folder;
  uint64_t bytes = 0;  // The limit on all of its files.
  uint64_t memory_bytes = 0;
  int index_files = 0;  // That RocksDB may keep open.
  RecordCopies copies;
  Clock::duration wipe_interval{};
};

// The blobs of one data folder: its regions, their index, and a thread that reclaims garbage, wipes it, and mends the
// drive after a failure. The calls are as in Tier, and any number of threads may write different entries.
class Drive {
 public:
  // The key and the metrics must outlive it. kUnavailable is a failure that may pass, and has cost no data.
  static Result<std::unique_ptr<Drive>> Open(DriveOptions options, NodeMetrics& metrics);

  Drive(const Drive&) = delete;
  Drive& operator=(const Drive&) = delete;
  ~Drive();

  [[nodiscard]] const std::filesystem::path& path() const { return options_.folder.path; }
  [[nodiscard]] uint64_t live_bytes() const { return live_bytes_; }

  // How long it has taken no writes, or zero.
  [[nodiscard]] Clock::duration failed_for() const;

  // Whether it has failed, and its mending has got nowhere, for the timeout of a bad sector.
  [[nodiscard]] bool is_stuck() const;

  // Mending closes the index for a while, so it waits until a migration is over. The entries so far are to be listed.
  void BeginService();
  [[nodiscard]] EntryId last_entry() const { return last_entry_; }

  // Up to `count` entries. Whoever has taken them up says so with the second.
  Result<ListedEntries> List(EntryId first, size_t count);
  void NoteListed(const ListedEntries& entries, EntryId last);
  [[nodiscard]] uint64_t unlisted_bytes() const { return unlisted_bytes_; }

  // It then lists no more, and erases the rest when it is mended.
  void GiveUpUnlisted();

  Status ListTagged(uint64_t tag, EntryId first, ListedEntries& into);
  Result<BlobLocation> Locate(BlobKey key);
  Status Read(BlobKey key, std::span<uint8_t> out, Verify verify);
  void ReadAhead(EntryId entry);

  // It waits while garbage that is in its way is being reclaimed. A migration may pass the limit.
  enum class Limit : uint8_t { kHolds, kWaived };
  Status Write(BlobKey key, ByteSpan bytes, Limit limit = Limit::kHolds);
  Status Erase(EntryId entry);
  Status Flush();

  // The first returns at once, with what to give the second.
  uint64_t StartWipe();
  Status AwaitWipe(uint64_t wipe, Deadline deadline);

 private:
  // The end of an open region. One thread has it at a time.
  struct Appender {
    std::optional<RegionFile> file;
    uint64_t end = 0;
  };

  // Writes the bytes of a blob at an offset, and completes its header.
  using Filler = std::function<Status(const RegionFile&, uint64_t offset, BlobHeader&)>;

  Drive(DriveOptions options, NodeMetrics& metrics);

  // drive.cpp. Those that touch the index need `open_mutex_` shared, or else the upkeep's thread.
  static Status GivenUp() { return Error(Code::kUnavailable, "the entries that were given up are yet to be erased"); }
  static Status Closed() { return Error(Code::kExhausted, "the data folder is being mended"); }
  std::shared_lock<std::shared_mutex> UseIndex();
  std::shared_lock<std::shared_mutex> AwaitIndex();
  Status AwaitMending();
  Result<BlobLocation> LocateHeld(BlobKey key);
  Status ReadAt(BlobKey key, const IndexedBlob& blob, std::span<uint8_t> out, Verify verify) const;
  Status Reserve(uint64_t bytes, Limit limit);
  Status AppendNew(BlobKey key, ByteSpan bytes);
  Status ListNew(BlobKey key, const IndexedBlob& blob) KVTRIE_REQUIRES(mutex_);
  Result<BlobLocation> Append(Appender& appender, BlobHeader& header, const Filler& fill);
  Status EraseRows(EntryId entry) KVTRIE_REQUIRES(mutex_);
  Status Commit(IndexBatch& batch) KVTRIE_REQUIRES(mutex_);
  void CloseRegion(Appender& appender);
  Status SyncRegions(const std::set<uint64_t>& regions);
  Status NoteIndexRead(Status status);
  void NoteFailure(const Status& failure, bool of_index) KVTRIE_REQUIRES(mutex_);
  [[nodiscard]] uint64_t used() const KVTRIE_REQUIRES(mutex_) { return regions_.bytes() + reserved_ + index_bytes_; }
  void Publish() KVTRIE_REQUIRES(mutex_);

  // drive_listing.cpp
  Status ListInto(ListedEntries& entries, EntryId first, EntryId last, size_t count);
  [[nodiscard]] bool IsUnlisted(EntryId entry) const KVTRIE_REQUIRES(mutex_);
  [[nodiscard]] bool Has(EntryId entry) const KVTRIE_REQUIRES(mutex_);

  // drive_upkeep.cpp
  void KeepUp(const std::stop_token& stop);
  bool Step(const std::stop_token& stop) KVTRIE_REQUIRES(mutex_);
  Status Recover(const std::stop_token& stop, bool at_start);
  void Mend(const std::stop_token& stop) KVTRIE_REQUIRES(mutex_);
  void MeasureIndex();
  [[nodiscard]] std::optional<uint64_t> NextToReclaim() const KVTRIE_REQUIRES(mutex_);
  Status Reclaim(uint64_t number, const RegionTable::Region& region);
  Status MoveIfLive(const RegionFile& from, BlobHeader header, uint64_t offset, std::set<uint64_t>& targets);
  Status Delete(uint64_t number);
  bool StepWipe() KVTRIE_REQUIRES(mutex_);
  Status WipeRegion(uint64_t number);
  Status WipeExtents(uint64_t number, std::span<const FileExtent> garbage, IndexBatch& batch);

  const DriveOptions options_;
  NodeMetrics* const metrics_;
  const uint64_t region_bytes_;
  const BlobIndex::Limits index_limits_;
  dev_t device_ = 0;

  // Only the upkeep's thread replaces the index. It sets `closing_` first, or readers could starve it.
  std::shared_mutex open_mutex_;
  std::atomic<bool> closing_ = false;
  std::unique_ptr<BlobIndex> index_;

  std::atomic<uint64_t> last_version_ = 0;
  std::atomic<EntryId> last_entry_ = UINT64_MAX;  // At BeginService.
  std::atomic<uint64_t> live_bytes_ = 0;
  std::atomic<Clock::time_point> failed_at_ = Clock::time_point::max();
  std::atomic<Clock::time_point> mending_moved_at_;
  std::atomic<uint64_t> unlisted_bytes_ = 0;
  std::atomic<bool> gave_up_ = false;
  Mutex flush_mutex_;

  Mutex mutex_;  // The index changes only under it. It is taken after the other two.
  std::condition_variable_any changed_;
  RegionTable regions_ KVTRIE_GUARDED_BY(mutex_);

  // What has been written and not erased, whatever the index says. Of the ids that are yet to be listed, all count but
  // those that have been erased.
  absl::btree_set<EntryId> entries_ KVTRIE_GUARDED_BY(mutex_);
  EntryId first_unlisted_ KVTRIE_GUARDED_BY(mutex_) = kNoEntry;
  absl::btree_set<EntryId> erased_unlisted_ KVTRIE_GUARDED_BY(mutex_);

  std::vector<Appender> idle_appenders_ KVTRIE_GUARDED_BY(mutex_);
  std::set<uint64_t> unsynced_ KVTRIE_GUARDED_BY(mutex_);
  bool unflushed_ KVTRIE_GUARDED_BY(mutex_) = false;
  uint64_t reserved_ KVTRIE_GUARDED_BY(mutex_) = 0;  // For writes under way.
  uint64_t awaited_ KVTRIE_GUARDED_BY(mutex_) = 0;   // By writes that wait for room.
  uint64_t index_bytes_ KVTRIE_GUARDED_BY(mutex_) = 0;
  std::array<uint64_t, 4> published_ KVTRIE_GUARDED_BY(mutex_){};

  Status failure_ KVTRIE_GUARDED_BY(mutex_);  // Set until it has been mended. Nothing is changed meanwhile.
  Status index_damage_ KVTRIE_GUARDED_BY(mutex_);
  std::vector<EntryId> condemned_ KVTRIE_GUARDED_BY(mutex_);  // Erased meanwhile.
  Deadline mend_at_ KVTRIE_GUARDED_BY(mutex_) = Deadline::max();
  Clock::duration mend_pause_ KVTRIE_GUARDED_BY(mutex_){};

  // Regions that could not be reclaimed, and are left alone until the next tick.
  std::set<uint64_t> stubborn_ KVTRIE_GUARDED_BY(mutex_);
  bool reclaiming_ KVTRIE_GUARDED_BY(mutex_) = false;

  // Wipes are numbered from 1, and one serves all that were asked for before it began.
  uint64_t wipe_wanted_ KVTRIE_GUARDED_BY(mutex_) = 0;
  uint64_t wipe_begun_ KVTRIE_GUARDED_BY(mutex_) = 0;
  uint64_t wipe_done_ KVTRIE_GUARDED_BY(mutex_) = 0;
  Status wipe_outcome_ KVTRIE_GUARDED_BY(mutex_);

  // The upkeep's own.
  Appender mover_;
  std::set<uint64_t> to_wipe_;
  Status wipe_failure_;
  Deadline wipe_at_;
  Deadline tick_at_;
  std::jthread upkeep_;
};

}  // namespace kvtrie
