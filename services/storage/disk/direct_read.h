// RocksDB reads a blob into a buffer of its own, sums it, and copies it into a second one. This skips both steps.
#pragma once

#include <rocksdb/file_system.h>

#include <memory>
#include <span>

#include "common/base/deadline.h"

namespace kvtrie {

// The default file system, except that it heeds DirectRead, and reports a bad sector as corruption.
std::shared_ptr<rocksdb::FileSystem> MakeDirectReadFileSystem(Clock::duration bad_sector_timeout);

// While it lives, a Get on this thread that would read a value of out's size from a blob file reads it into `out`,
// unchecked, and then fails. RocksDB still finds the value, checks its tables and keeps the file alive. The Get must
// verify checksums.
class DirectRead {
 public:
  DirectRead(size_t key_size, std::span<uint8_t> out);
  DirectRead(const DirectRead&) = delete;
  DirectRead& operator=(const DirectRead&) = delete;
  ~DirectRead();

  // If not, the Get's result stands, as for a value that is still in a write buffer.
  [[nodiscard]] bool done() const { return done_; }

 private:
  friend class DirectBlobFile;

  size_t header_size_;
  std::span<uint8_t> out_;
  bool done_ = false;
};

}  // namespace kvtrie
