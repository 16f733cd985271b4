#include "services/storage/disk/recovery.h"

#include <spdlog/spdlog.h>

namespace kvtrie {
namespace {

class Recovery {
 public:
  Recovery(const RecoveryJob& job, std::unique_ptr<BlobIndex> index) : job_(&job) { drive_.index = std::move(index); }

  Result<RecoveredDrive> Run(const std::map<uint64_t, uint64_t>& files) {
    KVTRIE_RETURN_IF_ERROR(Tally());
    for (const auto& [number, size] : files) {
      const Sums sums = sums_[number];
      if (sums.live + sums.garbage + sums.wiped != size && drive_.index->read_only().ok()) continue;
      drive_.regions.Set(number, {size, std::min(sums.live, size), sums.wiped});
      sums_.erase(number);
    }
    if (!sums_.empty()) drive_.last_region = sums_.rbegin()->first;
    if (!files.empty()) drive_.last_region = std::max(drive_.last_region, files.rbegin()->first);
    if (drive_.index->read_only().ok() && (!sums_.empty() || has_unwanted_)) KVTRIE_RETURN_IF_ERROR(Mend(files));
    return std::move(drive_);
  }

 private:
  struct Sums {
    uint64_t live = 0;
    uint64_t garbage = 0;
    uint64_t wiped = 0;
  };

  Status Tally() {
    const Result<std::map<uint64_t, uint64_t>> wiped = drive_.index->WipedBytes();
    KVTRIE_RETURN_IF_ERROR(wiped.status());
    for (const auto& [number, bytes] : *wiped) sums_[number].wiped = bytes;
    KVTRIE_RETURN_IF_ERROR(drive_.index->VisitGarbage(0, UINT64_MAX, [this](uint64_t number, Extent extent) {
      sums_[number].garbage += extent.bytes;
      return Status();
    }));
    return drive_.index->VisitBlobs(0, UINT64_MAX, [this](BlobKey key, const BlobLocation& location) {
      sums_[location.region].live += location.extent().bytes;
      has_unwanted_ = has_unwanted_ || !job_->wanted(key.entry);
      Note(key, location);
      return Status();
    });
  }

  void Note(BlobKey key, const BlobLocation& location) {
    drive_.entries.insert(drive_.entries.end(), key.entry);
    drive_.last_version = std::max(drive_.last_version, location.version);
  }

  Status Mend(const std::map<uint64_t, uint64_t>& files) {
    KVTRIE_RETURN_IF_ERROR(ForgetDoubtfulRows());
    prometheus::Gauge& left = job_->metrics->recovering_regions;
    size_t remaining = sums_.size();
    left.Increment(static_cast<double>(remaining));
    Status status;
    for (auto next = sums_.begin(); status.ok() && next != sums_.end(); ++next, --remaining, left.Decrement()) {
      const auto& [number, sums] = *next;
      const auto file = files.find(number);
      if (sums.live > 0 && (file == files.end() || file->second < sums.live + sums.garbage + sums.wiped))
        spdlog::warn("dropping what {} has lost: it is gone or cut short", job_->folder->PathOf(number).string());
      if (file != files.end()) status = Rescan(number, file->second);
    }
    left.Decrement(static_cast<double>(remaining));
    return status.ok() ? drive_.index->Sync() : status;
  }

  // Those of the regions that are to be read again, or are gone, and those of entries that have been erased.
  Status ForgetDoubtfulRows() {
    BlobIndex& index = *drive_.index;
    KVTRIE_RETURN_IF_ERROR(index.VisitBlobs(0, UINT64_MAX, [&](BlobKey key, const BlobLocation& location) {
      if (!sums_.contains(location.region) && job_->wanted(key.entry)) return Status();
      IndexBatch batch;
      batch.Erase(key);
      drive_.regions.Retire(location, batch);
      return index.Apply(batch);
    }));
    for (const auto& [number, sums] : sums_) {
      IndexBatch batch;
      batch.SetWiped(number, 0);
      KVTRIE_RETURN_IF_ERROR(index.VisitGarbage(number, number, [&batch](uint64_t region, Extent extent) {
        batch.EraseGarbage(region, extent);
        return Status();
      }));
      KVTRIE_RETURN_IF_ERROR(index.Apply(batch));
    }
    return {};
  }

  Status Rescan(uint64_t number, uint64_t size) {
    if (job_->stop.stop_requested()) return Error(Code::kUnavailable, "the node is stopping");
    const Result<RegionFile> file = RegionFile::Open(*job_->folder, number, RegionFile::Access::kChange);
    if (!file.ok()) return Error(Code::kUnavailable, file.status().message());
    drive_.regions.Set(number, {.open = true});
    const Result<uint64_t> end =
        file->Walk(size, [&](const BlobHeader& header, uint64_t offset) { return Adopt(*file, header, offset); });
    KVTRIE_RETURN_IF_ERROR(end.status());
    drive_.regions.Close(number);
    job_->metrics->recovered_regions.Increment();
    if (*end == size) return {};
    spdlog::warn("dropping the last {} bytes of {}, which are damaged or unfinished", size - *end,
                 job_->folder->PathOf(number).string());
    return file->Truncate(*end);
  }

  // A gap counts as garbage again, since a crash may have come before its bytes were wiped.
  Status Adopt(const RegionFile& file, const BlobHeader& header, uint64_t offset) {
    IndexedBlob blob = {BlobLocation::Of(header, file.number(), offset)};
    drive_.regions.Append(blob.location);
    bool stands = header.entry != BlobHeader::kGap && job_->wanted(header.entry);
    if (stands && header.index == BlobKey::kRecord) {
      blob.copy.resize(BlobHeader::kBytes + header.size);
      const Status read = file.Read(offset, blob.copy);
      if (!read.ok() && read.code() != Code::kDamaged) return read;
      stands = read.ok();
    }
    const Result<IndexedBlob> other = stands ? drive_.index->Find(header.key()) : Error(Code::kNotFound, "");
    if (!other.ok() && other.status().code() != Code::kNotFound) return other.status();
    const auto age_of = [](const BlobLocation& one) { return std::pair(one.version, one.moves); };
    IndexBatch batch;
    if (!stands || (other.ok() && age_of(other->location) >= age_of(blob.location))) {
      drive_.regions.Retire(blob.location, batch);
    } else {
      if (other.ok()) drive_.regions.Retire(other->location, batch);
      batch.Put(header.key(), blob);
      Note(header.key(), blob.location);
    }
    return drive_.index->Apply(batch);
  }

  const RecoveryJob* job_;
  RecoveredDrive drive_;
  std::map<uint64_t, Sums> sums_;  // In the end, only of the regions that are in doubt.
  bool has_unwanted_ = false;
};

Result<RecoveredDrive> OpenAndRecover(const RecoveryJob& job) {
  const Result<std::map<uint64_t, uint64_t>> files = job.folder->List();
  KVTRIE_RETURN_IF_ERROR(files.status());
  Result<std::unique_ptr<BlobIndex>> index = BlobIndex::Open(IndexPathIn(*job.folder), job.limits);
  KVTRIE_RETURN_IF_ERROR(index.status());
  return Recovery(job, *std::move(index)).Run(*files);
}

}  // namespace

std::filesystem::path IndexPathIn(const RegionFolder& folder) { return folder.path / "index"; }

Result<RecoveredDrive> RecoverDrive(const RecoveryJob& job) {
  Result<RecoveredDrive> drive = job.index_damage.ok() ? OpenAndRecover(job) : job.index_damage;
  if (drive.status().code() != Code::kDamaged) return drive;
  const std::filesystem::path index = IndexPathIn(*job.folder);
  spdlog::error("rebuilding {} from the regions: {}", index.string(), drive.status().message());
  std::error_code error;
  std::filesystem::remove_all(index, error);
  if (error) return Error(Code::kUnavailable, "cannot delete ", index.string(), ": ", error.message());
  return OpenAndRecover(job);
}

}  // namespace kvtrie
