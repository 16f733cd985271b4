// Opening the BlobDB of a data folder, and telling whether it is sound.
#pragma once

#include <rocksdb/db.h>

#include <map>
#include <memory>

#include "services/storage/disk/rocksdb_tier.h"

namespace kvtrie {

// A file that is lost counts as damage too.
Status Checked(const rocksdb::Status& status);

rocksdb::Options OptionsFor(RocksDbLimits limits, rocksdb::Env& env);

struct OpenedDatabase {
  std::unique_ptr<rocksdb::DB> db;
  std::map<BlobKey, uint64_t> sizes;
};

// Makes one if there is none, and checks every table and every blob header. After kDamaged, its blob files are as they
// were. One that cannot be written, as on a full file system, is opened for reading.
Result<OpenedDatabase> OpenDatabase(const rocksdb::Options& options, const std::filesystem::path& path);

Result<std::map<BlobKey, uint64_t>> ListBlobs(rocksdb::DB& db);

// With no write-ahead log, since that would write every frame twice. Write buffers reach the disk in order.
Status Apply(rocksdb::DB& db, rocksdb::WriteBatch& batch);

Status EraseRows(rocksdb::DB& db, BlobKey key, uint64_t pieces);

}  // namespace kvtrie
