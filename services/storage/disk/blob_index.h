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

  [[nodiscard]] Extent extent() const { return {offset, BlobHeader::StoredBytes(size)}; }
  bool operator==(const BlobLocation&) const = default;
};

struct IndexedBlob {
  BlobLocation location;
  Bytes copy;  // A record's header and stored bytes, so that a start reads no region.
};

// Changes that take effect together.
class IndexBatch {
 public:
  IndexBatch();
  IndexBatch(const IndexBatch&) = delete;
  IndexBatch& operator=(const IndexBatch&) = delete;
  ~IndexBatch();

  void Put(BlobKey key, const IndexedBlob& blob);
  void Erase(BlobKey key);
  void AddGarbage(uint64_t region, Extent extent);
  void EraseGarbage(uint64_t region, Extent extent);
  void SetWiped(uint64_t region, uint64_t bytes);  // Zero takes no row.

 private:
  friend class BlobIndex;

  std::unique_ptr<rocksdb::WriteBatch> batch_;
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

  // Each goes by rising keys, and stops at a visit that fails. The ranges include both ends.
  using BlobVisitor = std::function<Status(BlobKey, const BlobLocation&)>;
  using GarbageVisitor = std::function<Status(uint64_t region, Extent)>;
  [[nodiscard]] Status VisitBlobs(EntryId first, EntryId last, const BlobVisitor& visit) const;
  [[nodiscard]] Status VisitGarbage(uint64_t first, uint64_t last, const GarbageVisitor& visit) const;
  [[nodiscard]] Result<std::map<uint64_t, uint64_t>> WipedBytes() const;

  [[nodiscard]] Status Apply(const IndexBatch& batch);
  [[nodiscard]] Status Sync();

 private:
  BlobIndex(std::filesystem::path path, Clock::duration bad_sector_timeout)
      : path_(std::move(path)), bad_sector_timeout_(bad_sector_timeout) {}

  using RowVisitor = std::function<Status(uint64_t major, uint32_t minor, ByteSpan value)>;
  [[nodiscard]] Status VisitRows(char kind, uint64_t first, uint64_t last, const RowVisitor& visit) const;

  template <typename Call>
  Status Checked(const Call& call) const;

  const std::filesystem::path path_;
  const Clock::duration bad_sector_timeout_;
  std::unique_ptr<rocksdb::DB> db_;
  Status read_only_;
};

}  // namespace kvtrie
