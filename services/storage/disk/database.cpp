#include "services/storage/disk/database.h"

#include <rocksdb/cache.h>
#include <rocksdb/table.h>
#include <rocksdb/write_batch.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>

#include "services/storage/disk/blob_file.h"
#include "services/storage/disk/rows.h"

namespace kvtrie {
namespace {

// Its errors reach us as statuses. With a log file of its own, Debian's build aborts when that cannot be written.
class NoRocksDbLog final : public rocksdb::Logger {
 public:
  NoRocksDbLog() : Logger(rocksdb::InfoLogLevel::HEADER_LEVEL) {}

  using Logger::Logv;
  void Logv(const char* /*format*/, va_list /*arguments*/) override {}
};

// RocksDB reports some of these as corruption, so only its text tells them apart.
bool NamesPassingError(std::string_view text) {
  constexpr std::array kPassing = {EMFILE, ENFILE, ENOMEM, EIO,    EAGAIN, EINTR,    EBUSY,  ETIMEDOUT,
                                   ESTALE, ENOSPC, EDQUOT, ENODEV, ENXIO,  ENOTCONN, ENOLCK, EREMOTEIO};
  return std::ranges::any_of(kPassing, [text](int error) {
    return text.find(": " + std::generic_category().message(error)) != std::string_view::npos;
  });
}

// A mistake of the operator's, which is no reason to give up any data.
Status CheckPermissions(const std::filesystem::path& path) {
  std::error_code error;
  const auto denied = [](const std::filesystem::path& one) {
    return access(one.c_str(), R_OK | W_OK) != 0 && errno == EACCES;
  };
  if (!denied(path) && std::ranges::none_of(std::filesystem::directory_iterator(path, error), denied)) return {};
  return Invalid("the node's user may not read and write all of ", path);
}

// RocksDB takes a manifest that is cut short for one whose writer crashed, and deletes the files that it then does not
// know. After a real crash those are few, and not worth a rebuild.
Status CheckManifest(rocksdb::DB& db, const std::filesystem::path& path) {
  std::vector<rocksdb::LiveFileMetaData> tables;
  db.GetLiveFilesMetaData(&tables);
  rocksdb::ColumnFamilyMetaData family;
  db.GetColumnFamilyMetaData(&family);
  uint64_t latest = 0;
  for (const rocksdb::LiveFileMetaData& table : tables) latest = std::max(latest, table.file_number);
  for (const rocksdb::BlobMetaData& file : family.blob_files) latest = std::max(latest, file.blob_file_number);
  uint64_t unknown = 0;
  const Result<BlobFiles> files = BlobFilesIn(path);
  KVTRIE_RETURN_IF_ERROR(files.status());
  for (const auto& [number, file] : *files) {
    std::error_code error;
    if (const uint64_t size = std::filesystem::file_size(file, error); number > latest && !error) unknown += size;
  }
  if (unknown > family.blob_file_size / 8) return Damaged("RocksDB's manifest lacks the latest ", unknown, " bytes");
  if (unknown > 0) spdlog::warn("dropping the latest {} bytes, which RocksDB's manifest does not list", unknown);
  return {};
}

// It only reads, since an opening for writes deletes files.
Result<OpenedDatabase> Inspect(const rocksdb::Options& options, const std::filesystem::path& path) try {
  rocksdb::DB* opened = nullptr;
  KVTRIE_RETURN_IF_ERROR(Checked(rocksdb::DB::OpenForReadOnly(options, path, &opened)));
  std::unique_ptr<rocksdb::DB> db(opened);
  KVTRIE_RETURN_IF_ERROR(CheckManifest(*db, path));
  KVTRIE_RETURN_IF_ERROR(Checked(db->VerifyChecksum()));
  Result<std::map<BlobKey, uint64_t>> sizes = ListBlobs(*db);
  KVTRIE_RETURN_IF_ERROR(sizes.status());
  return OpenedDatabase{std::move(db), *std::move(sizes)};
} catch (const std::exception& thrown) {
  // A table's footer has no checksum, and RocksDB allocates whatever size it gives.
  return Damaged("RocksDB: ", thrown.what());
}

}  // namespace

Status Checked(const rocksdb::Status& status) {
  if (status.ok()) return {};
  const std::string text = status.ToString();
  const bool damaged = (status.IsCorruption() || status.IsPathNotFound()) && !NamesPassingError(text);
  const Code code = damaged ? Code::kDamaged : Code::kUnavailable;
  return Error(status.IsNotFound() ? Code::kNotFound : code, "RocksDB: ", Printable(text));
}

rocksdb::Options OptionsFor(RocksDbLimits limits, rocksdb::Env& env) {
  rocksdb::Options options;
  options.env = &env;
  options.create_if_missing = true;
  options.compression = rocksdb::kNoCompression;
  options.enable_blob_files = true;
  options.min_blob_size = 0;  // So the blob files alone hold all that a rebuild needs.
  options.blob_file_size = std::min(limits.folder_bytes / 32, 256 * kMiB);
  options.write_buffer_size = std::min({limits.memory_bytes / 3, limits.folder_bytes / 32, 64 * kMiB});
  options.max_write_buffer_number = 2;
  options.max_open_files = 512;
  options.max_file_opening_threads = 1;  // The caller's, which catches what a damaged table throws.

  rocksdb::BlockBasedTableOptions table;
  table.block_cache = rocksdb::NewLRUCache(limits.memory_bytes / 3, 2);
  table.checksum = rocksdb::kXXH3;
  table.cache_index_and_filter_blocks = true;
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));

  // RocksDB's own files count against the limit too.
  options.allow_fallocate = false;
  options.info_log = std::make_shared<NoRocksDbLog>();
  options.max_manifest_file_size = std::min(limits.folder_bytes / 128, 16 * kMiB);
  options.stats_dump_period_sec = 0;
  return options;
}

Result<OpenedDatabase> OpenDatabase(const rocksdb::Options& options, const std::filesystem::path& path) {
  KVTRIE_RETURN_IF_ERROR(CheckPermissions(path));
  OpenedDatabase database;
  std::error_code error;
  if (std::filesystem::is_regular_file(path, error) || std::filesystem::is_directory(path / "LOCK", error))
    return Damaged("a file stands where a folder belongs, or the reverse");
  if (std::filesystem::exists(path, error) && !std::filesystem::is_empty(path, error)) {
    rocksdb::Options existing = options;
    existing.create_if_missing = false;
    Result<OpenedDatabase> inspected = Inspect(existing, path);
    const Status failure = inspected.status();
    if (!failure.ok()) return {NamesPassingError(failure.message()) ? failure : Damaged(failure.message())};
    database = *std::move(inspected);
  }
  rocksdb::DB* opened = nullptr;
  const rocksdb::Status status = rocksdb::DB::Open(options, path, &opened);
  if (status.ok()) {
    database.db.reset(opened);
  } else if (database.db && Checked(status).code() != Code::kDamaged) {
    spdlog::error("{} is only read for now: {}", path.string(), Checked(status).message());
  } else {
    return Checked(status);
  }
  return database;
}

Result<std::map<BlobKey, uint64_t>> ListBlobs(rocksdb::DB& db) {
  const std::string end(1, static_cast<char>(RowKey::Kind::kContents));
  const rocksdb::Slice bound = end;
  rocksdb::ReadOptions options;
  options.iterate_upper_bound = &bound;
  std::map<BlobKey, uint64_t> sizes;
  const std::unique_ptr<rocksdb::Iterator> row(db.NewIterator(options));
  for (row->SeekToFirst(); row->Valid(); row->Next()) {
    const std::optional<RowKey> key = RowKey::Parse(row->key().ToStringView());
    if (!key) return Damaged("the database has a row that is not kvtrie's");
    sizes.emplace_hint(sizes.end(), key->blob, SizeInBlobHeader(row->value().ToStringView()));
  }
  KVTRIE_RETURN_IF_ERROR(Checked(row->status()));
  return sizes;
}

Status Apply(rocksdb::DB& db, rocksdb::WriteBatch& batch) {
  rocksdb::WriteOptions options;
  options.disableWAL = true;
  return Checked(db.Write(options, &batch));
}

Status EraseRows(rocksdb::DB& db, BlobKey key, uint64_t pieces) {
  rocksdb::WriteBatch batch;
  KVTRIE_RETURN_IF_ERROR(Checked(batch.Delete(BlobHeaderKey(key))));
  for (uint64_t piece = 0; piece < pieces; ++piece) KVTRIE_RETURN_IF_ERROR(Checked(batch.Delete(PieceKey(key, piece))));
  return Apply(db, batch);
}

}  // namespace kvtrie
