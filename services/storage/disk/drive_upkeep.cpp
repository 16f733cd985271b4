// Drive: what its own thread does.
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include "common/base/limits.h"
#include "services/storage/disk/drive.h"

namespace kvtrie {
namespace {

// Of the limit, in percent. The later that reclaiming begins, the more of a region has become garbage by itself.
constexpr uint64_t kReclaimAboveShare = 92;

// Restarts leave small regions behind. Past this many times as many as would fill the drive, they are merged.
constexpr uint64_t kMostRegionsFactor = 3;

constexpr auto kTick = std::chrono::milliseconds(250);

// Reads miss while a drive is mended, so attempts that do not help grow rarer.
constexpr Clock::duration kShortestMendPause = std::chrono::seconds(1);
constexpr Clock::duration kLongestMendPause = std::chrono::minutes(10);

constexpr uint64_t kMovedAtOnce = kMiB;

// A folder that was deleted under the node is made again, but not on the file system that an unmounted drive has bared.
Status RemakeFolder(const std::filesystem::path& path, dev_t device) {
  std::filesystem::path nearest = std::filesystem::absolute(path);
  struct stat found{};
  while (stat(nearest.c_str(), &found) != 0 && errno == ENOENT) nearest = nearest.parent_path();
  if (found.st_dev != device) return Error(Code::kUnavailable, "the drive of ", path.string(), " is gone");
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (!error) std::filesystem::permissions(path, std::filesystem::perms::owner_all, error);
  return error ? Error(Code::kUnavailable, "cannot make ", path.string(), ": ", error.message()) : Status();
}

}  // namespace

void Drive::KeepUp(const std::stop_token& stop) {
  wipe_at_ = After(options_.wipe_interval);
  const std::stop_callback wake(stop, [this] {
    const MutexLock lock(mutex_);
    changed_.notify_all();
  });
  const MutexLock lock(mutex_);
  while (!stop.stop_requested()) {
    if (Step(stop)) {
      changed_.notify_all();
    } else {
      changed_.wait_until(mutex_, tick_at_);
    }
  }
}

// False if there was nothing to do.
bool Drive::Step(const std::stop_token& stop) {
  if (Passed(tick_at_)) {
    tick_at_ = After(kTick);
    stubborn_.clear();
    const MutexUnlock unlock(mutex_);
    MeasureIndex();
    return true;
  }
  if (!failure_.ok()) {
    if (!Passed(mend_at_)) return false;
    Mend(stop);
    return true;
  }
  if (!condemned_.empty()) {
    const EntryId entry = condemned_.back();
    condemned_.pop_back();
    std::ignore = EraseRows(entry);
    const MutexUnlock others_turn(mutex_);
    return true;
  }
  // The two take turns, so that a drop ends however hard the drive is written.
  const bool wiped = StepWipe();
  const std::optional<uint64_t> victim = NextToReclaim();
  if (!victim || !failure_.ok()) return wiped;
  const RegionTable::Region region = *regions_.Find(*victim);
  reclaiming_ = true;
  Status status;
  {
    const MutexUnlock unlock(mutex_);
    status = Reclaim(*victim, region);
  }
  reclaiming_ = false;
  if (!status.ok()) stubborn_.insert(*victim);
  return true;
}

Status Drive::Recover(const std::stop_token& stop, bool at_start) {
  MutexLock lock(mutex_);
  const Status index_damage = index_damage_;
  const bool gave_up = gave_up_;
  lock.unlock();
  std::function<bool(EntryId)> wanted = [this](EntryId entry) {
    if (!is_stuck()) mending_moved_at_ = Clock::now();
    const MutexLock relock(mutex_);
    return Has(entry);
  };
  if (at_start) wanted = nullptr;
  Result<RecoveredDrive> recovered =
      RecoverDrive({&options_.folder, &options_.copies, index_limits_, index_damage, wanted, metrics_, stop});
  KVTRIE_RETURN_IF_ERROR(recovered.status());
  const Status read_only = recovered->index->read_only();
  if (at_start && !read_only.ok()) spdlog::error("{} is only read for now: {}", path().string(), read_only.message());
  MeasureIndex();

  const std::scoped_lock closed(open_mutex_);
  index_ = std::move(recovered->index);
  lock.lock();
  const uint64_t last_region = regions_.last().region;
  regions_ = std::move(recovered->regions);
  regions_.last().region = std::max(regions_.last().region, last_region);
  last_version_ = std::max(last_version_.load(), regions_.last().version);
  index_damage_ = {};
  if (gave_up != gave_up_) {
    NoteFailure(GivenUp(), /*of_index=*/false);
  } else if (read_only.ok()) {
    failure_ = {};
    failed_at_ = Clock::time_point::max();
  } else {
    NoteFailure(read_only, /*of_index=*/true);
  }
  Publish();
  return {};
}

void Drive::Mend(const std::stop_token& stop) {
  std::error_code error;
  const uint64_t room = std::filesystem::space(path(), error).available;
  if (!error && room < 2 * index_limits_.write_buffer_bytes() && index_damage_.ok()) {
    mend_at_ = After(kShortestMendPause);
    return;
  }
  Status status;
  {
    const MutexUnlock unlock(mutex_);
    closing_ = true;
    {
      const std::scoped_lock closed(open_mutex_);
      index_.reset();
      mover_ = {};
      const MutexLock lock(mutex_);
      idle_appenders_.clear();
    }
    closing_ = false;
    status = RemakeFolder(path(), device_);
    if (status.ok()) status = Recover(stop, /*at_start=*/false);
  }
  if (!status.ok()) spdlog::error("cannot open {} again: {}", path().string(), status.message());
  mend_pause_ = std::clamp(2 * mend_pause_, kShortestMendPause, kLongestMendPause);
  mend_at_ = After(mend_pause_);
  wipe_begun_ = wipe_done_;
}

void Drive::MeasureIndex() {
  uint64_t bytes = 0;
  std::error_code error;
  for (std::filesystem::directory_iterator file(IndexPathIn(options_.folder), error); !error && file != end(file);
       file.increment(error)) {
    std::error_code gone;
    const uint64_t size = file->file_size(gone);
    bytes += gone ? 0 : size;
  }
  const MutexLock lock(mutex_);
  if (!error) index_bytes_ = bytes;
  Publish();
}

std::optional<uint64_t> Drive::NextToReclaim() const {
  const std::optional<uint64_t> lightest = regions_.LeastLive(stubborn_);
  if (lightest && regions_.Find(*lightest)->live == 0) return lightest;
  if (used() + awaited_ > options_.bytes / 100 * kReclaimAboveShare) return regions_.MostGarbage(stubborn_);
  const bool too_many = regions_.count() > kMostRegionsFactor * (options_.bytes / region_bytes_);
  return too_many && lightest && regions_.Find(*lightest)->live < region_bytes_ / 2 ? lightest : std::nullopt;
}

// What lies past damage goes with the file.
Status Drive::Reclaim(uint64_t number, const RegionTable::Region& region) {
  if (region.live == 0) return Delete(number);
  const Result<RegionFile> file = RegionFile::Open(options_.folder, number, RegionFile::Access::kRead);
  if (!file.ok()) return file.status().code() == Code::kDamaged ? Delete(number) : file.status();
  std::set<uint64_t> targets;
  const Result<uint64_t> end = file->Walk(region.size, [&](const BlobHeader& header, uint64_t offset) {
    return header.entry == BlobHeader::kGap ? Status() : MoveIfLive(*file, header, offset, targets);
  });
  // Even after a failure: what has been moved is garbage here, and may be wiped.
  KVTRIE_RETURN_IF_ERROR(SyncRegions(targets));
  KVTRIE_RETURN_IF_ERROR(end.status());
  return Delete(number);
}

Status Drive::MoveIfLive(const RegionFile& from, BlobHeader header, uint64_t offset, std::set<uint64_t>& targets) {
  const BlobLocation source = BlobLocation::Of(header, from.number(), offset);
  Result<IndexedBlob> blob = index_->Find(header.key());
  if (blob.ok() ? blob->location != source : blob.status().code() == Code::kNotFound) return {};
  KVTRIE_RETURN_IF_ERROR(NoteIndexRead(blob.status()));

  ++header.moves;
  Status read;
  const Filler copy = [&](const RegionFile& to, uint64_t at, BlobHeader& /*same*/) {
    Bytes piece;
    for (uint64_t done = 0; done < header.size; done += piece.size()) {
      piece.resize(std::min(header.size - done, kMovedAtOnce));
      read = from.Read(offset + BlobHeader::kBytes + done, piece);
      if (!read.ok()) return Error(Code::kNotFound, read.message());  // It is no failure to write.
      KVTRIE_RETURN_IF_ERROR(to.Write(at + done, piece));
    }
    return Status();
  };
  const Result<BlobLocation> target = Append(mover_, header, copy);
  if (!target.ok()) return read.code() == Code::kDamaged ? Status() : target.status();
  targets.insert(target->region);
  Count(metrics_->disk_moved_bytes, header.size);

  const MutexLock lock(mutex_);
  regions_.Append(header.entry, *target);
  unsynced_.insert(target->region);
  blob = index_->Find(header.key());
  if (!blob.ok() && blob.status().code() != Code::kNotFound) NoteFailure(blob.status(), /*of_index=*/true);
  IndexBatch batch;
  if (blob.ok() && blob->location == source) {
    regions_.Retire(std::exchange(blob->location, *target), batch);
    batch.Put(header.key(), *blob);
  } else {
    regions_.Retire(*target, batch);
  }
  return Commit(batch);
}

Status Drive::Delete(uint64_t number) {
  const std::filesystem::path file = options_.folder.PathOf(number);
  MutexLock lock(mutex_);
  RegionTable::Region region = *regions_.Find(number);
  if (region.live > 0) spdlog::warn("dropping {} bytes: {} is damaged", region.live, file.string());
  region.live = 0;
  regions_.Set(number, region);
  lock.unlock();
  std::error_code error;
  std::filesystem::remove_all(file, error);
  if (error) return Error(Code::kUnavailable, "cannot delete ", file.string(), ": ", error.message());
  KVTRIE_RETURN_IF_ERROR(NoteIndexRead(index_->TakeGarbage(number, [this](auto /*extents*/, IndexBatch& batch) {
    const MutexLock relock(mutex_);
    return Commit(batch);
  })));
  lock.lock();
  regions_.Remove(number);
  IndexBatch batch;
  return Commit(batch);
}

// It begins a wipe, wipes one region, or ends the wipe. False if none is due.
bool Drive::StepWipe() {
  const bool begins = wipe_begun_ == wipe_done_;
  if (begins && wipe_wanted_ <= wipe_done_ && !Passed(wipe_at_)) return false;
  if (begins) {
    ++wipe_begun_;
    wipe_at_ = After(options_.wipe_interval);
    to_wipe_ = regions_.unwiped();
    wipe_failure_ = {};
  }
  const bool ends = to_wipe_.empty();
  {
    const MutexUnlock unlock(mutex_);
    // The regions that were deleted meanwhile must stay so.
    Status status = ends ? options_.folder.Sync() : WipeRegion(to_wipe_.extract(to_wipe_.begin()).value());
    if (!status.ok()) wipe_failure_ = std::move(status);
  }
  if (ends) {
    wipe_done_ = wipe_begun_;
    wipe_outcome_ = wipe_failure_;
  }
  return true;
}

Status Drive::WipeRegion(uint64_t number) {
  Status wiped;
  const Status listed = index_->TakeGarbage(number, [&](std::span<const FileExtent> garbage, IndexBatch& batch) {
    return wiped = WipeExtents(number, garbage, batch);
  });
  return wiped.ok() ? NoteIndexRead(listed) : wiped;
}

Status Drive::WipeExtents(uint64_t number, std::span<const FileExtent> garbage, IndexBatch& batch) {
  uint64_t bytes = 0;
  for (const FileExtent& extent : garbage) bytes += extent.bytes;
  // Or a crash could bring back rows whose bytes are gone.
  KVTRIE_RETURN_IF_ERROR(SyncRegions({}));
  const Result<RegionFile> file = RegionFile::Open(options_.folder, number, RegionFile::Access::kChange);
  if (file.status().code() != Code::kDamaged)
    KVTRIE_RETURN_IF_ERROR(file.ok() ? file->Wipe(Joined(garbage)) : file.status());
  Count(metrics_->disk_wiped_bytes, bytes);

  const MutexLock lock(mutex_);
  if (const RegionTable::Region* const found = regions_.Find(number)) {
    RegionTable::Region region = *found;
    region.wiped += bytes;
    regions_.Set(number, region);
  }
  return Commit(batch);
}

}  // namespace kvtrie
