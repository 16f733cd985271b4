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
constexpr char kWipedRow = 'w';

static_assert(sizeof(BlobLocation) == 32, "it is stored as it lies");

std::string RowKey(char kind, uint64_t major, uint64_t minor) {
  Bytes bytes = {static_cast<uint8_t>(kind)};
  AppendField(bytes, __builtin_bswap64(major));
  AppendField(bytes, __builtin_bswap32(static_cast<uint32_t>(minor)));
  return std::string(AsText(bytes));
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
  AppendBytes(value, blob.copy);
  batch_->Put(RowKey(kBlobRow, key.entry, key.index), AsText(value));
}

void IndexBatch::Erase(BlobKey key) { batch_->Delete(RowKey(kBlobRow, key.entry, key.index)); }

void IndexBatch::AddGarbage(uint64_t region, Extent extent) {
  batch_->Put(RowKey(kGarbageRow, region, extent.offset), AsText(BytesOf(std::span(&extent.bytes, 1))));
}

void IndexBatch::EraseGarbage(uint64_t region, Extent extent) {
  batch_->Delete(RowKey(kGarbageRow, region, extent.offset));
}

void IndexBatch::SetWiped(uint64_t region, uint64_t bytes) {
  const std::string key = RowKey(kWipedRow, region, 0);
  bytes == 0 ? batch_->Delete(key) : batch_->Put(key, AsText(BytesOf(std::span(&bytes, 1))));
}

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
    return index->Checked([&] { return OpenRocksDb(options, path, read_only, index->db_); });
  };
  index->read_only_ = open(false);
  options.create_if_missing = false;
  if (index->read_only_.code() == Code::kDamaged || (!index->read_only_.ok() && !open(true).ok()))
    return index->read_only_;
  return index;
}

BlobIndex::~BlobIndex() = default;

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
  FieldReader reader(AsBytes(value.ToStringView()));
  const auto location = reader.Read<BlobLocation>();
  return IndexedBlob{location, {reader.rest().begin(), reader.rest().end()}};
}

Status BlobIndex::VisitRows(char kind, uint64_t first, uint64_t last, const RowVisitor& visit) const {
  // Without a bound, the last step would pass over any number of deleted rows.
  const std::string end = RowKey(kind, last, UINT32_MAX) + '\0';
  const rocksdb::Slice bound = end;
  rocksdb::ReadOptions options;
  options.iterate_upper_bound = &bound;
  options.fill_cache = first == last;
  Status visited;
  KVTRIE_RETURN_IF_ERROR(Checked([&] {
    const std::unique_ptr<rocksdb::Iterator> row(db_->NewIterator(options));
    for (row->Seek(RowKey(kind, first, 0)); visited.ok() && row->Valid(); row->Next()) {
      FieldReader key(AsBytes(row->key().ToStringView()).subspan(1));
      const uint64_t major = __builtin_bswap64(key.Read<uint64_t>());
      visited = visit(major, __builtin_bswap32(key.Read<uint32_t>()), AsBytes(row->value().ToStringView()));
    }
    return row->status();
  }));
  return visited;
}

Status BlobIndex::VisitBlobs(EntryId first, EntryId last, const BlobVisitor& visit) const {
  return VisitRows(kBlobRow, first, last, [&visit](uint64_t entry, uint32_t index, ByteSpan value) {
    return visit({entry, index}, FieldReader(value).Read<BlobLocation>());
  });
}

Status BlobIndex::VisitGarbage(uint64_t first, uint64_t last, const GarbageVisitor& visit) const {
  return VisitRows(kGarbageRow, first, last, [&visit](uint64_t region, uint32_t offset, ByteSpan value) {
    return visit(region, {offset, FieldReader(value).Read<uint64_t>()});
  });
}

Result<std::map<uint64_t, uint64_t>> BlobIndex::WipedBytes() const {
  std::map<uint64_t, uint64_t> wiped;
  KVTRIE_RETURN_IF_ERROR(VisitRows(kWipedRow, 0, UINT64_MAX, [&wiped](uint64_t region, uint32_t, ByteSpan value) {
    wiped[region] = FieldReader(value).Read<uint64_t>();
    return Status();
  }));
  return wiped;
}

Status BlobIndex::Apply(const IndexBatch& batch) {
  if (batch.batch_->Count() == 0) return {};
  KVTRIE_RETURN_IF_ERROR(read_only_);
  return Checked([&] { return db_->Write({}, batch.batch_.get()); });
}

Status BlobIndex::Sync() {
  KVTRIE_RETURN_IF_ERROR(read_only_);
  return Checked([&] { return db_->SyncWAL(); });
}

}  // namespace kvtrie
