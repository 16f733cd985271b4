// A drive's RocksDB, which says where each blob lies and what is garbage. The regions hold all that it does, so a
// damaged one is deleted and made anew.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <vector>

#include "services/storage/disk/region_file.h"

namespace rocksdb {
class DB;
class WriteBatch;
}  // namespace rocksdb

namespace kvtrie {

struct BlobLocation {
  uint64_t region = 0;
  uint64_t offset = 0;
  uint64_t version = 0;
  uint32_t moves = 0;
  uint32_t size = 0;

  static BlobLocation Of(const BlobHeader& header, uint64_t region, uint64_t offset) {
    return {region, offset, header.version, header.moves, header.size};
  }

  [[nodiscard]] FileExtent extent() const { return {offset, BlobHeader::StoredBytes(size)}; }
  bool operator==(const BlobLocation&) const = default;
};

struct IndexedBlob {
  BlobLocation location;
  std::vector<uint64_t> tags;  // These two are a record's.
  Bytes copy;                  // Its header and stored bytes, so that a start reads no region.
};

// The greatest that a drive has used, so that it uses none again.
struct LastNumbers {
  uint64_t region = 0;
  EntryId entry = kNoEntry;
  uint64_t version = 0;
};

struct RegionRow {
  uint64_t size = 0;
  uint64_t live = 0;
  uint64_t wiped = 0;
  LastNumbers last;  // As the row was written.
};

// Changes that take effect together.
class IndexBatch {
 public:
  IndexBatch();
  IndexBatch(const IndexBatch&) = delete;
  IndexBatch& operator=(const IndexBatch&) = delete;
  ~IndexBatch();

  void Put(BlobKey key, const IndexedBlob& blob);
  void Erase(BlobKey key, const IndexedBlob& blob);
  void AddGarbage(uint64_t region, FileExtent extent);
  void PutRegion(uint64_t region, const RegionRow& row);
  void EraseRegion(uint64_t region);

 private:
  friend class BlobIndex;

  void PutGarbage();

  std::unique_ptr<rocksdb::WriteBatch> batch_;
  uint64_t garbage_region_ = 0;  // An entry's blobs mostly lie side by side, and then share a row.
  FileExtent garbage_;
};

// Any thread may call. It fails with kDamaged if it must be made anew, and else with kUnavailable.
class BlobIndex {
 public:
  struct Limits {
    uint64_t drive_bytes = 0;
    uint64_t memory_bytes = 0;
    int open_files = 0;
    Clock::duration bad_sector_timeout{};

    [[nodiscard]] uint64_t write_buffer_bytes() const;
  };

  // Makes one if there is none. One that cannot be written, as on a full file system, is opened for reading.
  static Result<std::unique_ptr<BlobIndex>> Open(const std::filesystem::path& path, const Limits& limits);

  BlobIndex(const BlobIndex&) = delete;
  BlobIndex& operator=(const BlobIndex&) = delete;
  ~BlobIndex();

  // Why it is open only for reading, if it is.
  [[nodiscard]] const Status& read_only() const { return read_only_; }

  // kNotFound if there is none.
  [[nodiscard]] Result<IndexedBlob> Find(BlobKey key) const;

  // It goes by rising keys, up to `last` or until a visit returns false.
  using BlobVisitor = std::function<bool(BlobKey, const IndexedBlob&)>;
  [[nodiscard]] Status VisitBlobs(EntryId first, EntryId last, const BlobVisitor& visit) const;

  [[nodiscard]] Result<std::vector<EntryId>> Tagged(uint64_t tag, EntryId first) const;
  [[nodiscard]] Result<std::map<uint64_t, RegionRow>> Regions() const;

  // Hands on a region's garbage that is not wiped, by rising offsets and a few thousand extents at a time. The batch
  // has the erasure of their rows, and is the taker's to apply.
  using GarbageTaker = std::function<Status(std::span<const FileExtent>, IndexBatch&)>;
  [[nodiscard]] Status TakeGarbage(uint64_t region, const GarbageTaker& take) const;

  [[nodiscard]] Status Apply(IndexBatch& batch);
  [[nodiscard]] Status Sync();

 private:
  BlobIndex(std::filesystem::path path, Clock::duration bad_sector_timeout)
      : path_(std::move(path)), bad_sector_timeout_(bad_sector_timeout) {}

  [[nodiscard]] Status OpenTables();

  using RowVisitor = std::function<bool(uint64_t major, uint64_t minor, ByteSpan value)>;
  [[nodiscard]] Status VisitRows(const std::string& from, const std::string& to, bool cache,
                                 const RowVisitor& visit) const;

  template <typename Call>
  Status Checked(const Call& call) const;

  const std::filesystem::path path_;
  const Clock::duration bad_sector_timeout_;
  std::unique_ptr<rocksdb::DB> db_;
  Status read_only_;
};

}  // namespace kvtrie
