#pragma once

#include <filesystem>
#include <memory>

#include "common/base/deadline.h"
#include "services/storage/tier.h"

namespace kvtrie {

struct RocksDbLimits {
  uint64_t folder_bytes = 0;  // Everything in the folder: garbage, tables, and the room that compaction needs.
  uint64_t memory_bytes = 0;  // Write buffers and caches.
  Clock::duration bad_sector_timeout = std::chrono::seconds(20);
  Clock::duration reader_timeout = std::chrono::seconds(1);  // For readers to leave the files that a compaction frees.
};

// Opens the data folder at `path` and the BlobDB in it. A damaged one is rebuilt, now or by a later Flush.
// kUnavailable is a failure that may pass, and has cost no data.
Result<std::unique_ptr<Tier>> OpenRocksDbTier(const std::filesystem::path& path, RocksDbLimits limits);

}  // namespace kvtrie
