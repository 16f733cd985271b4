// Drive: what its callers' threads do.
#include "services/storage/disk/drive.h"

#include <sys/stat.h>

#include "common/base/limits.h"

namespace kvtrie {
namespace {

// Smaller regions mix fewer lifetimes, so less is moved to reclaim them.
constexpr uint64_t kRegionsOfDrive = 512;
constexpr uint64_t kSmallestRegion = kMiB / 16;
constexpr uint64_t kLargestRegion = kGiB;

// Of the limit, for blobs that are being moved and for the index's compactions.
constexpr uint64_t kSpareShare = 25;

// Calls wait so long for a drive to be mended. After that they fail, since they would hold up those of other drives.
constexpr auto kMendingPatience = std::chrono::seconds(2);

}  // namespace

Drive::Drive(DriveOptions options, NodeMetrics& metrics)
    : options_(std::move(options)),
      metrics_(&metrics),
      region_bytes_(std::clamp(options_.bytes / kRegionsOfDrive, kSmallestRegion, kLargestRegion)),
      index_limits_{options_.bytes, options_.memory_bytes, options_.index_files, options_.folder.bad_sector_timeout},
      last_version_(static_cast<uint64_t>(std::chrono::microseconds(WallNow().time_since_epoch()).count())) {}

Result<std::unique_ptr<Drive>> Drive::Open(DriveOptions options, NodeMetrics& metrics) {
  std::unique_ptr<Drive> drive(new Drive(std::move(options), metrics));
  struct stat folder{};
  if (stat(drive->path().c_str(), &folder) != 0) return SystemError(Concat("find ", drive->path().string()));
  drive->device_ = folder.st_dev;
  KVTRIE_RETURN_IF_ERROR(drive->Recover({}, /*at_start=*/true));
  drive->upkeep_ = std::jthread([own = drive.get()](const std::stop_token& stop) { own->KeepUp(stop); });
  return drive;
}

Drive::~Drive() {
  upkeep_ = {};
  const MutexLock lock(mutex_);
  regions_ = {};
  index_bytes_ = 0;
  failure_ = {};
  Publish();
}

Clock::duration Drive::failed_for() const {
  const Clock::time_point now = Clock::now();
  return now - std::min(failed_at_.load(), now);
}

bool Drive::is_stuck() const {
  const Clock::duration timeout = options_.folder.bad_sector_timeout;
  return failed_for() > timeout && Passed(mending_moved_at_.load() + timeout);
}

void Drive::BeginService() {
  const MutexLock lock(mutex_);
  unlisted_bytes_ = regions_.live();
  last_entry_ = regions_.last().entry;
  // An index that could only be opened for reading is left open while the node starts.
  mend_at_ = After(std::chrono::seconds(failure_.ok() ? 0 : 1));
  if (!failure_.ok()) failed_at_ = Clock::now();
  changed_.notify_all();
}

std::shared_lock<std::shared_mutex> Drive::UseIndex() {
  if (closing_) return {};
  std::shared_lock lock(open_mutex_);
  if (!index_) lock.unlock();
  return lock;
}

std::shared_lock<std::shared_mutex> Drive::AwaitIndex() {
  std::shared_lock open = UseIndex();
  return !open && AwaitMending().ok() ? UseIndex() : std::move(open);
}

Status Drive::AwaitMending() {
  const MutexLock lock(mutex_);
  while (!failure_.ok() && failed_for() < kMendingPatience && mend_at_ < failed_at_.load() + kMendingPatience)
    changed_.wait_for(mutex_, kMendingPatience - failed_for());
  return failure_;
}

Result<BlobLocation> Drive::Locate(BlobKey key) {
  const std::shared_lock open = AwaitIndex();
  if (!open) return Closed();
  const Result<BlobLocation> location = LocateHeld(key);
  return location.ok() ? location : NoteIndexRead(location.status());
}

// Under the lock, so that the blob is not moved meanwhile.
Result<BlobLocation> Drive::LocateHeld(BlobKey key) {
  const MutexLock lock(mutex_);
  const Result<IndexedBlob> blob = index_->Find(key);
  KVTRIE_RETURN_IF_ERROR(blob.status());
  if (!regions_.Holds(blob->location)) return Error(Code::kNotFound, "the blob is lost");
  return blob->location;
}

// A blob may be moved or wiped while it is being read. It is damaged only if it still lies where it was looked for.
Status Drive::Read(BlobKey key, std::span<uint8_t> out, Verify verify) {
  const std::shared_lock open = AwaitIndex();
  if (!open) return Closed();
  Status status;
  for (BlobLocation tried;;) {
    const Result<IndexedBlob> blob = index_->Find(key);
    if (!blob.ok()) return NoteIndexRead(blob.status());
    if (std::exchange(tried, blob->location) == blob->location) return status;
    status = ReadAt(key, *blob, out, verify);
    if (status.code() != Code::kDamaged) return status;
  }
}

Status Drive::ReadAt(BlobKey key, const IndexedBlob& blob, std::span<uint8_t> out, Verify verify) const {
  if (blob.location.size != out.size()) return Damaged("a blob on disk has the wrong size");
  if (blob.copy.size() == BlobHeader::kBytes + out.size()) {
    const Result<Bytes> record = options_.copies.Open(blob);
    if (record.ok()) std::ranges::copy(*record, out.begin());
    return record.status();
  }
  const Result<RegionFile> file = RegionFile::Open(options_.folder, blob.location.region, RegionFile::Access::kRead);
  KVTRIE_RETURN_IF_ERROR(file.status());
  const Result<BlobHeader> header = file->ReadBlob(blob.location.offset, out);
  KVTRIE_RETURN_IF_ERROR(header.status());
  if (header->key() != key || header->size != out.size()) return Damaged("a blob on disk is not where it was written");
  const DiskKey* const disk_key = options_.copies.key;
  return verify == Verify::kByReader && disk_key == nullptr ? Status() : OpenBlob(*header, out, disk_key);
}

void Drive::ReadAhead(EntryId entry) {
  const std::shared_lock open = UseIndex();
  std::map<uint64_t, std::vector<FileExtent>> by_region;
  const auto note = [&by_region](BlobKey key, const IndexedBlob& blob) {
    if (!key.is_record()) by_region[blob.location.region].push_back(blob.location.extent());
    return true;
  };
  if (!open || !index_->VisitBlobs(entry, entry, note).ok()) return;
  for (auto& [number, extents] : by_region) {
    std::ranges::sort(extents, {}, &FileExtent::offset);
    const Result<RegionFile> file = RegionFile::Open(options_.folder, number, RegionFile::Access::kRead);
    for (const FileExtent& extent : Joined(extents)) {
      if (file.ok()) file->ReadAhead(extent);
    }
  }
}

Status Drive::Write(BlobKey key, ByteSpan bytes, Limit limit) {
  const uint64_t room = BlobHeader::StoredBytes(bytes.size());
  KVTRIE_RETURN_IF_ERROR(AwaitMending());
  KVTRIE_RETURN_IF_ERROR(Reserve(room, limit));
  Status status = AppendNew(key, bytes);
  const MutexLock lock(mutex_);
  reserved_ -= room;
  return status;
}

Status Drive::Reserve(uint64_t bytes, Limit limit) {
  const uint64_t most = options_.bytes - std::max(options_.bytes / kSpareShare, 4 * region_bytes_);
  const MutexLock lock(mutex_);
  awaited_ += bytes;
  const auto fits = [&]() KVTRIE_REQUIRES(mutex_) { return limit == Limit::kWaived || used() + bytes <= most; };
  if (NextToReclaim()) changed_.notify_all();
  while (!fits() && failure_.ok() && (reclaiming_ || NextToReclaim())) changed_.wait(mutex_);
  awaited_ -= bytes;
  KVTRIE_RETURN_IF_ERROR(failure_);
  if (!fits()) return Error(Code::kExhausted, "the data folder is at its limit");
  reserved_ += bytes;
  return {};
}

Status Drive::AppendNew(BlobKey key, ByteSpan bytes) {
  const std::shared_lock open = UseIndex();
  if (!open) return Closed();
  MutexLock lock(mutex_);
  Appender appender;
  if (!idle_appenders_.empty()) {
    appender = std::move(idle_appenders_.back());
    idle_appenders_.pop_back();
  }
  lock.unlock();

  BlobHeader header = {key.entry, key.index, static_cast<uint32_t>(bytes.size()), ++last_version_};
  Bytes stored;
  const Filler fill = [&](const RegionFile& file, uint64_t offset, BlobHeader& own) {
    return SealBlob(own, bytes, options_.copies.key, [&](ByteSpan piece) {
      if (key.is_record()) AppendBytes(stored, piece);
      return file.Write(std::exchange(offset, offset + piece.size()), piece);
    });
  };
  const Result<BlobLocation> location = Append(appender, header, fill);
  IndexedBlob blob = {location.ok() ? *location : BlobLocation()};
  if (key.is_record()) {
    blob.tags = options_.copies.TagsOf(key.entry, bytes);
    AppendField(blob.copy, header);
    AppendBytes(blob.copy, stored);
  }

  lock.lock();
  Status status = location.ok() ? ListNew(key, blob) : location.status();
  if (appender.end < region_bytes_) {
    idle_appenders_.push_back(std::move(appender));
  } else {
    lock.unlock();
    CloseRegion(appender);
  }
  return status;
}

Status Drive::ListNew(BlobKey key, const IndexedBlob& blob) {
  entries_.insert(key.entry);
  IndexBatch batch;
  if (key.is_record()) {
    const Result<IndexedBlob> earlier = index_->Find(key);
    if (earlier.ok()) {
      batch.Erase(key, *earlier);
      regions_.Retire(earlier->location, batch);
    } else if (earlier.status().code() != Code::kNotFound) {
      NoteFailure(earlier.status(), /*of_index=*/true);
    }
  }
  regions_.Append(key.entry, blob.location);
  unsynced_.insert(blob.location.region);
  batch.Put(key, blob);
  return Commit(batch);
}

// A blob that is larger than a region gets one to itself, so it is never moved.
Result<BlobLocation> Drive::Append(Appender& appender, BlobHeader& header, const Filler& fill) {
  const uint64_t bytes = BlobHeader::StoredBytes(header.size);
  if (appender.end > 0 && appender.end + bytes > region_bytes_) CloseRegion(appender);
  const auto write = [&]() -> Status {
    if (!appender.file) {
      MutexLock lock(mutex_);
      const uint64_t number = ++regions_.last().region;
      lock.unlock();
      Result<RegionFile> file = RegionFile::Open(options_.folder, number, RegionFile::Access::kCreate);
      KVTRIE_RETURN_IF_ERROR(file.status());
      appender.file = *std::move(file);
      lock.lock();
      regions_.Set(number, {.open = true});
    }
    // An index that cannot be written could erase nothing, and so make no room.
    KVTRIE_RETURN_IF_ERROR(appender.file->CheckRoom(bytes, 8 * index_limits_.write_buffer_bytes()));
    KVTRIE_RETURN_IF_ERROR(fill(*appender.file, appender.end + BlobHeader::kBytes, header));
    return appender.file->Finish(appender.end, header);
  };
  const Status status = write();
  if (status.ok() && appender.file)
    return BlobLocation::Of(header, appender.file->number(), std::exchange(appender.end, appender.end + bytes));

  const Status undone = appender.file ? appender.file->Truncate(appender.end) : Status();
  const MutexLock lock(mutex_);
  if (status.code() == Code::kExhausted && undone.ok()) {
    // Wiping gives the garbage's room back to the file system.
    if (!regions_.unwiped().empty()) wipe_wanted_ = wipe_begun_ + 1;
    changed_.notify_all();
  } else if (status.code() != Code::kNotFound || !undone.ok()) {
    NoteFailure(status, /*of_index=*/false);
  }
  return status;
}

void Drive::CloseRegion(Appender& appender) {
  const Appender closed = std::exchange(appender, {});
  if (!closed.file) return;
  closed.file->StartSync();
  const MutexLock lock(mutex_);
  regions_.Close(closed.file->number());
  if (NextToReclaim()) changed_.notify_all();
}

Status Drive::Erase(EntryId entry) {
  {
    const MutexLock lock(mutex_);
    if (!Has(entry)) return {};
    entries_.erase(entry);
    if (IsUnlisted(entry)) erased_unlisted_.insert(entry);
  }
  std::ignore = AwaitMending();
  const std::shared_lock open = UseIndex();
  const MutexLock lock(mutex_);
  if (open && failure_.ok()) return EraseRows(entry);
  condemned_.push_back(entry);
  return failure_.ok() ? Closed() : failure_;
}

Status Drive::EraseRows(EntryId entry) {
  IndexBatch batch;
  const Status listed =
      index_->VisitBlobs(entry, entry, [&](BlobKey key, const IndexedBlob& blob) KVTRIE_REQUIRES(mutex_) {
        batch.Erase(key, blob);
        regions_.Retire(blob.location, batch);
        return true;
      });
  if (!listed.ok()) NoteFailure(listed, /*of_index=*/true);
  if (NextToReclaim()) changed_.notify_all();
  return Commit(batch);
}

// After a failure the table of regions may be ahead of the index, until mending makes it anew.
Status Drive::Commit(IndexBatch& batch) {
  KVTRIE_RETURN_IF_ERROR(failure_);
  regions_.Save(batch);
  if (const Status status = index_->Apply(batch); !status.ok()) NoteFailure(status, /*of_index=*/true);
  unflushed_ = true;
  Publish();
  return failure_;
}

Status Drive::Flush() {
  KVTRIE_RETURN_IF_ERROR(AwaitMending());
  const std::shared_lock open = UseIndex();
  if (!open) return Closed();
  const MutexLock flushing(flush_mutex_);
  MutexLock lock(mutex_);
  if (!std::exchange(unflushed_, false)) return failure_;
  std::set<uint64_t> regions = std::exchange(unsynced_, {});
  lock.unlock();
  Status status = SyncRegions(regions);
  lock.lock();
  if (status.ok()) mend_pause_ = {};
  if (!status.ok()) unsynced_.merge(regions);
  unflushed_ = unflushed_ || !status.ok();
  return status;
}

Status Drive::SyncRegions(const std::set<uint64_t>& regions) {
  const auto note = [this](Status status, bool of_index) {
    const MutexLock lock(mutex_);
    if (!status.ok() && status.code() != Code::kExhausted) NoteFailure(status, of_index);
    return status;
  };
  for (const uint64_t number : regions) {
    const Result<RegionFile> file = RegionFile::Open(options_.folder, number, RegionFile::Access::kChange);
    const Status status = file.ok() ? file->Sync() : file.status();
    if (status.ok()) continue;
    MutexLock lock(mutex_);
    const RegionTable::Region* const region = regions_.Find(number);
    if (region == nullptr || region->live == 0) continue;  // It is being reclaimed.
    lock.unlock();
    return note(status, /*of_index=*/false);
  }
  if (!regions.empty()) KVTRIE_RETURN_IF_ERROR(note(options_.folder.Sync(), /*of_index=*/false));
  return note(index_->Sync(), /*of_index=*/true);
}

uint64_t Drive::StartWipe() {
  const MutexLock lock(mutex_);
  changed_.notify_all();
  return wipe_wanted_ = wipe_begun_ + 1;
}

Status Drive::AwaitWipe(uint64_t wipe, Deadline deadline) {
  KVTRIE_RETURN_IF_ERROR(AwaitMending());
  const MutexLock lock(mutex_);
  if (!changed_.wait_until(mutex_, deadline,
                           [&]() KVTRIE_REQUIRES(mutex_) { return wipe_done_ >= wipe || !failure_.ok(); }))
    return Error(Code::kDeadlineExceeded, "the disk is still being wiped");
  return failure_.ok() ? wipe_outcome_ : failure_;
}

// The blob may be sound, and the index that is made anew will find it.
Status Drive::NoteIndexRead(Status status) {
  if (status.code() != Code::kDamaged) return status;
  const MutexLock lock(mutex_);
  NoteFailure(status, /*of_index=*/true);
  return Error(Code::kUnavailable, status.message());
}

void Drive::NoteFailure(const Status& failure, bool of_index) {
  if (of_index && failure.code() == Code::kDamaged) index_damage_ = failure;
  if (!failure_.ok()) return;
  failure_ = Error(Code::kUnavailable, failure.message());
  failed_at_ = Clock::now();
  Publish();
  changed_.notify_all();
}

// The series sum over all drives.
void Drive::Publish() {
  live_bytes_ = regions_.live();
  const std::array<uint64_t, 4> now = {regions_.bytes() + index_bytes_, regions_.bytes() - regions_.live(),
                                       regions_.count(), failure_.ok() ? 0U : 1U};
  const std::array gauges = {&metrics_->disk_bytes, &metrics_->disk_garbage_bytes, &metrics_->disk_regions,
                             &metrics_->failed_drives};
  for (size_t index = 0; index < gauges.size(); ++index)
    gauges.at(index)->Increment(static_cast<double>(now.at(index)) - static_cast<double>(published_.at(index)));
  published_ = now;
}

}  // namespace kvtrie
