#include "services/storage/disk/recovery.h"

#include <spdlog/spdlog.h>

namespace kvtrie {
namespace {

class Recovery {
 public:
  Recovery(const RecoveryJob& job, std::unique_ptr<BlobIndex> index) : job_(&job) { drive_.index = std::move(index); }

  Result<RecoveredDrive> Run(const std::map<uint64_t, uint64_t>& files) {
    Result<std::map<uint64_t, RegionRow>> rows = drive_.index->Regions();
    KVTRIE_RETURN_IF_ERROR(rows.status());
    // A node cannot start without it, so damage here must be mended now.
    if (const Status found = drive_.index->Find(kNodeRecord).status(); found.code() != Code::kNotFound)
      KVTRIE_RETURN_IF_ERROR(found);
    LastNumbers& last = drive_.regions.last();
    for (const auto& [number, row] : *rows) {
      last = {std::max(last.region, row.last.region), std::max(last.entry, row.last.entry),
              std::max(last.version, row.last.version)};
    }
    rows->erase(0);
    const bool writable = drive_.index->read_only().ok();
    for (const auto& [number, size] : files) {
      const auto row = rows->try_emplace(number).first;
      if (row->second.size != size && writable) continue;
      drive_.regions.Set(number, {size, std::min(row->second.live, size), row->second.wiped});
      rows->erase(row);
    }
    IndexBatch unchanged;
    drive_.regions.Save(unchanged);
    if (writable && !rows->empty()) KVTRIE_RETURN_IF_ERROR(Mend(*rows, files));
    if (writable && job_->wanted) KVTRIE_RETURN_IF_ERROR(EraseUnwanted());
    return std::move(drive_);
  }

 private:
  Status Commit(IndexBatch& batch) {
    drive_.regions.Save(batch);
    return drive_.index->Apply(batch);
  }

  // The rows of blobs that are lost stay until their entries are erased, since only a scan of all would find them.
  Status Mend(const std::map<uint64_t, RegionRow>& doubtful, const std::map<uint64_t, uint64_t>& files) {
    prometheus::Gauge& left = job_->metrics->recovering_regions;
    size_t remaining = doubtful.size();
    left.Increment(static_cast<double>(remaining));
    Status status;
    for (auto next = doubtful.begin(); status.ok() && next != doubtful.end(); ++next, --remaining, left.Decrement()) {
      const auto& [number, row] = *next;
      const auto file = files.find(number);
      if (row.live > 0 && (file == files.end() || file->second < row.size))
        spdlog::warn("dropping what {} has lost: it is gone or cut short", job_->folder->PathOf(number).string());
      status = Forget(number);
      if (status.ok() && file != files.end()) status = Rescan(number, file->second);
    }
    left.Decrement(static_cast<double>(remaining));
    return status.ok() ? drive_.index->Sync() : status;
  }

  Status Forget(uint64_t number) {
    // Its own row goes first, so that an interruption leaves it in doubt.
    drive_.regions.Remove(number);
    IndexBatch own;
    KVTRIE_RETURN_IF_ERROR(Commit(own));
    return drive_.index->TakeGarbage(number, [this](auto /*extents*/, IndexBatch& batch) { return Commit(batch); });
  }

  Status EraseUnwanted() {
    Status status;
    KVTRIE_RETURN_IF_ERROR(drive_.index->VisitBlobs(0, UINT64_MAX, [&](BlobKey key, const IndexedBlob& blob) {
      if (job_->wanted(key.entry)) return true;
      IndexBatch batch;
      batch.Erase(key, blob);
      drive_.regions.Retire(blob.location, batch);
      status = Commit(batch);
      return status.ok();
    }));
    return status;
  }

  Status Rescan(uint64_t number, uint64_t size) {
    if (job_->stop.stop_requested()) return Error(Code::kUnavailable, "the node is stopping");
    drive_.regions.Set(number, {.open = size > 0});
    if (size == 0) return {};  // It may be no file.
    const Result<RegionFile> file = RegionFile::Open(*job_->folder, number, RegionFile::Access::kChange);
    if (!file.ok()) return Error(Code::kUnavailable, file.status().message());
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

  // kDamaged if it is of no use.
  Status CopyRecord(const RegionFile& file, const BlobHeader& header, IndexedBlob& blob) const {
    blob.copy.resize(BlobHeader::kBytes + header.size);
    KVTRIE_RETURN_IF_ERROR(file.Read(blob.location.offset, blob.copy));
    const Result<Bytes> record = job_->copies->Open(blob);
    if (record.ok()) blob.tags = job_->copies->TagsOf(header.entry, *record);
    return record.status();
  }

  // A gap counts as garbage again, since a crash may have come before its bytes were wiped.
  Status Adopt(const RegionFile& file, const BlobHeader& header, uint64_t offset) {
    const BlobKey key = header.key();
    IndexedBlob blob = {BlobLocation::Of(header, file.number(), offset)};
    bool stands = header.entry != BlobHeader::kGap && (!job_->wanted || job_->wanted(header.entry));
    if (stands && key.is_record()) {
      const Status copied = CopyRecord(file, header, blob);
      if (!copied.ok() && copied.code() != Code::kDamaged) return copied;
      stands = copied.ok();
    }
    const Result<IndexedBlob> other =
        header.entry != BlobHeader::kGap ? drive_.index->Find(key) : Error(Code::kNotFound, "");
    if (!other.ok() && other.status().code() != Code::kNotFound) return other.status();
    const auto age_of = [](const BlobLocation& one) { return std::pair(one.version, one.moves); };
    const bool other_stands = other.ok() && drive_.regions.Holds(other->location);
    stands = stands && (!other_stands || age_of(other->location) < age_of(blob.location));

    IndexBatch batch;
    if (other.ok() && (stands || other->location == blob.location)) {
      batch.Erase(key, *other);
      drive_.regions.Retire(other->location, batch);
    }
    drive_.regions.Append(header.entry, blob.location);
    stands ? batch.Put(key, blob) : drive_.regions.Retire(blob.location, batch);
    return Commit(batch);
  }

  const RecoveryJob* job_;
  RecoveredDrive drive_;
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
