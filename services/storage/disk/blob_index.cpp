#include "services/storage/disk/blob_index.h"

#include <rocksdb/cache.h>
#include <rocksdb/file_system.h>
#include <rocksdb/table.h>
#include <rocksdb/write_batch.h>

#include "common/base/limits.h"
#include "services/storage/disk/bad_sectors.h"
#include "services/storage/disk/rocksdb_support.h"

namespace kvtrie {
namespace {

constexpr char kBlobRow = 'b';
constexpr char kGarbageRow = 'g';
constexpr char kRegionRow = 'r';
constexpr char kTagRow = 't';

static_assert(sizeof(BlobLocation) == 32 && sizeof(RegionRow) == 48, "they are stored as they lie");

std::string RowKey(char kind, uint64_t major, uint64_t minor) {
  const std::array numbers = {__builtin_bswap64(major), __builtin_bswap64(minor)};
  return kind + std::string(AsText(BytesOf(std::span<const uint64_t>(numbers))));
}

// Both records of an entry may have the same tag.
std::string TagKey(uint64_t tag, BlobKey key) {
  return RowKey(kTagRow, tag, key.entry) + static_cast<char>(BlobKey::kRecord - key.index);
}

IndexedBlob BlobFrom(ByteSpan value) {
  FieldReader reader(value);
  IndexedBlob blob = {reader.Read<BlobLocation>()};
  blob.tags = reader.ReadArray<uint64_t>(reader.Read<uint32_t>());
  AppendBytes(blob.copy, reader.rest());
  return blob;
}

// The data folder has a lock of its own. RocksDB would never release its lock after an opening that throws.
class NoLocks final : public rocksdb::FileSystemWrapper {
 public:
  NoLocks() : FileSystemWrapper(Default()) {}

  [[nodiscard]] const char* Name() const override { return "NoLocks"; }

  rocksdb::IOStatus LockFile(const std::string& /*path*/, const rocksdb::IOOptions& /*options*/,
                             rocksdb::FileLock** lock, rocksdb::IODebugContext* /*debug*/) override {
    *lock = &nothing_;
    return {};
  }

  rocksdb::IOStatus UnlockFile(rocksdb::FileLock* /*lock*/, const rocksdb::IOOptions& /*options*/,
                               rocksdb::IODebugContext* /*debug*/) override {
    return {};
  }

 private:
  rocksdb::FileLock nothing_;
};

rocksdb::Options OptionsFor(const BlobIndex::Limits& limits) {
  rocksdb::Options options = QuietOptions();
  static rocksdb::Env* const kEnv = rocksdb::NewCompositeEnv(std::make_shared<NoLocks>()).release();
  options.env = kEnv;
  options.create_if_missing = true;
  options.disable_auto_compactions = true;  // Until OpenTables.
  options.compression = rocksdb::kNoCompression;
  options.write_buffer_size = limits.write_buffer_bytes();
  options.max_write_buffer_number = 2;
  options.target_file_size_base = options.write_buffer_size;
  options.max_bytes_for_level_base = 4 * options.write_buffer_size;
  options.level_compaction_dynamic_level_bytes = true;
  options.max_open_files = limits.open_files;
  options.table_cache_numshardbits = 0;

  rocksdb::BlockBasedTableOptions table;
  table.block_cache = rocksdb::NewLRUCache(limits.memory_bytes / 3, 2);
  table.checksum = rocksdb::kXXH3;
  table.cache_index_and_filter_blocks = true;
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));

  // Its own files count against the limit too.
  options.allow_fallocate = false;
  options.max_manifest_file_size = std::min(limits.drive_bytes / 256, 16 * kMiB);
  return options;
}

}  // namespace

// A batch with no limit on its size refuses nothing.
IndexBatch::IndexBatch() : batch_(std::make_unique<rocksdb::WriteBatch>()) {}
IndexBatch::~IndexBatch() = default;

void IndexBatch::Put(BlobKey key, const IndexedBlob& blob) {
  Bytes value;
  AppendField(value, blob.location);
  AppendField(value, static_cast<uint32_t>(blob.tags.size()));
  AppendBytes(value, BytesOf(std::span(blob.tags)));
  AppendBytes(value, blob.copy);
  batch_->Put(RowKey(kBlobRow, key.entry, key.index), AsText(value));
  for (const uint64_t tag : blob.tags) batch_->Put(TagKey(tag, key), {});
}

void IndexBatch::Erase(BlobKey key, const IndexedBlob& blob) {
  batch_->Delete(RowKey(kBlobRow, key.entry, key.index));
  for (const uint64_t tag : blob.tags) batch_->Delete(TagKey(tag, key));
}

void IndexBatch::AddGarbage(uint64_t region, FileExtent extent) {
  if (region != garbage_region_ || extent.offset != garbage_.end()) {
    PutGarbage();
    garbage_region_ = region;
    garbage_.offset = extent.offset;
  }
  garbage_.bytes += extent.bytes;
}

void IndexBatch::PutGarbage() {
  if (garbage_.bytes == 0) return;
  batch_->Put(RowKey(kGarbageRow, garbage_region_, garbage_.offset), AsText(BytesOf(std::span(&garbage_.bytes, 1))));
  garbage_ = {};
}

void IndexBatch::PutRegion(uint64_t region, const RegionRow& row) {
  batch_->Put(RowKey(kRegionRow, region, 0), AsText(BytesOf(std::span(&row, 1))));
}

void IndexBatch::EraseRegion(uint64_t region) { batch_->Delete(RowKey(kRegionRow, region, 0)); }

uint64_t BlobIndex::Limits::write_buffer_bytes() const {
  return std::max(std::min({memory_bytes / 3, drive_bytes / 256, 64 * kMiB}), kMiB / 16);
}

template <typename Call>
Status BlobIndex::Checked(const Call& call) const {
  Status status = CallRocksDb(call);
  if (!status.ok() && NamesError(status.message(), EIO) && IsBadSector(path_ / "CURRENT", 0, bad_sector_timeout_))
    return Damaged("it has a bad sector: ", status.message());
  return status;
}

Result<std::unique_ptr<BlobIndex>> BlobIndex::Open(const std::filesystem::path& path, const Limits& limits) {
  std::unique_ptr<BlobIndex> index(new BlobIndex(path, limits.bad_sector_timeout));
  rocksdb::Options options = OptionsFor(limits);
  const auto open = [&](bool read_only) {
    index->db_.reset();
    KVTRIE_RETURN_IF_ERROR(index->Checked([&] { return OpenRocksDb(options, path, read_only, index->db_); }));
    return read_only ? Status() : index->OpenTables();
  };
  index->read_only_ = open(false);
  options.create_if_missing = false;
  if (index->read_only_.code() == Code::kDamaged || (!index->read_only_.ok() && !open(true).ok()))
    return index->read_only_;
  return index;
}

BlobIndex::~BlobIndex() = default;

// If a compaction were the first to open a table with a damaged footer, nothing would catch what RocksDB throws.
Status BlobIndex::OpenTables() {
  return Checked([this] {
    std::vector<rocksdb::LiveFileMetaData> tables;
    db_->GetLiveFilesMetaData(&tables);
    for (const rocksdb::LiveFileMetaData& table : tables) {
      const std::string end = table.smallestkey + '\0';
      const rocksdb::Slice bound = end;
      rocksdb::ReadOptions options;
      options.iterate_upper_bound = &bound;
      const std::unique_ptr<rocksdb::Iterator> row(db_->NewIterator(options));
      row->Seek(table.smallestkey);
      if (!row->status().ok()) return row->status();
    }
    return db_->EnableAutoCompaction({db_->DefaultColumnFamily()});
  });
}

Result<IndexedBlob> BlobIndex::Find(BlobKey key) const {
  rocksdb::PinnableSlice value;
  bool missing = false;
  KVTRIE_RETURN_IF_ERROR(Checked([&] {
    const rocksdb::Status status =
        db_->Get({}, db_->DefaultColumnFamily(), RowKey(kBlobRow, key.entry, key.index), &value);
    missing = status.IsNotFound();
    return missing ? rocksdb::Status::OK() : status;
  }));
  if (missing) return Error(Code::kNotFound, "the blob is not on disk");
  return BlobFrom(AsBytes(value.ToStringView()));
}

Status BlobIndex::VisitRows(const std::string& from, const std::string& to, bool cache, const RowVisitor& visit) const {
  // Without a bound, the last step would pass over any number of deleted rows.
  const rocksdb::Slice bound = to;
  rocksdb::ReadOptions options;
  options.iterate_upper_bound = &bound;
  options.fill_cache = cache;
  return Checked([&] {
    const std::unique_ptr<rocksdb::Iterator> row(db_->NewIterator(options));
    for (row->Seek(from); row->Valid(); row->Next()) {
      const auto numbers = FieldReader(AsBytes(row->key().ToStringView()).subspan(1)).Read<std::array<uint64_t, 2>>();
      if (!visit(__builtin_bswap64(numbers[0]), __builtin_bswap64(numbers[1]), AsBytes(row->value().ToStringView())))
        break;
    }
    return row->status();
  });
}

Status BlobIndex::VisitBlobs(EntryId first, EntryId last, const BlobVisitor& visit) const {
  const RowVisitor visit_row = [&visit](uint64_t entry, uint64_t index, ByteSpan value) {
    return visit({entry, static_cast<uint32_t>(index)}, BlobFrom(value));
  };
  return VisitRows(RowKey(kBlobRow, first, 0), RowKey(kBlobRow, last, UINT64_MAX), first == last, visit_row);
}

Result<std::vector<EntryId>> BlobIndex::Tagged(uint64_t tag, EntryId first) const {
  std::vector<EntryId> entries;
  const RowVisitor note = [&entries](uint64_t /*tag*/, EntryId entry, ByteSpan /*empty*/) {
    if (entries.empty() || entries.back() != entry) entries.push_back(entry);
    return true;
  };
  KVTRIE_RETURN_IF_ERROR(VisitRows(RowKey(kTagRow, tag, first), RowKey(kTagRow, tag, UINT64_MAX), true, note));
  return entries;
}

Result<std::map<uint64_t, RegionRow>> BlobIndex::Regions() const {
  std::map<uint64_t, RegionRow> rows;
  const RowVisitor note = [&rows](uint64_t region, uint64_t /*zero*/, ByteSpan value) {
    rows[region] = FieldReader(value).Read<RegionRow>();
    return true;
  };
  KVTRIE_RETURN_IF_ERROR(VisitRows(RowKey(kRegionRow, 0, 0), RowKey(kRegionRow, UINT64_MAX, 1), false, note));
  return rows;
}

Status BlobIndex::TakeGarbage(uint64_t region, const GarbageTaker& take) const {
  constexpr size_t kAtOnce = 4096;
  for (uint64_t from = 0;;) {
    std::vector<FileExtent> garbage;
    IndexBatch batch;
    const RowVisitor note = [&](uint64_t /*same*/, uint64_t offset, ByteSpan value) {
      garbage.push_back({offset, FieldReader(value).Read<uint64_t>()});
      batch.batch_->Delete(RowKey(kGarbageRow, region, offset));
      return garbage.size() < kAtOnce;
    };
    KVTRIE_RETURN_IF_ERROR(
        VisitRows(RowKey(kGarbageRow, region, from), RowKey(kGarbageRow, region, UINT64_MAX), false, note));
    if (!garbage.empty()) KVTRIE_RETURN_IF_ERROR(take(garbage, batch));
    if (garbage.size() < kAtOnce) return {};
    from = garbage.back().end();
  }
}

Status BlobIndex::Apply(IndexBatch& batch) {
  batch.PutGarbage();
  if (batch.batch_->Count() == 0) return {};
  KVTRIE_RETURN_IF_ERROR(read_only_);
  return Checked([&] { return db_->Write({}, batch.batch_.get()); });
}

Status BlobIndex::Sync() {
  KVTRIE_RETURN_IF_ERROR(read_only_);
  return Checked([&] { return db_->SyncWAL(); });
}

}  // namespace kvtrie
