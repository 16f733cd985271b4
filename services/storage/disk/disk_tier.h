#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "services/metrics.h"
#include "services/storage/tier.h"

namespace kvtrie {

struct DiskOptions {
  std::vector<std::filesystem::path> folders;  // One for each drive.
  uint64_t bytes = 0;                          // The limit on all of them together, garbage and indexes included.
  uint64_t memory_bytes = 0;                   // For RocksDB's write buffers and caches.
  std::filesystem::path key_file;              // Empty for no encryption.
  bool allow_missing_drives = false;
  Clock::duration bad_sector_timeout = std::chrono::seconds(20);
  Clock::duration wipe_interval = std::chrono::minutes(1);
  Tagger tagger;
};

// The most descriptors that a tier of so many drives holds, beside one for each read that is under way.
uint64_t DescriptorsOfDisk(size_t drives);

// Opens the data folders, and migrates one of format 1. kUnavailable is a failure that may pass, and has cost no data.
// The metrics must outlive the tier.
Result<std::unique_ptr<Tier>> OpenDiskTier(const DiskOptions& options, NodeMetrics& metrics);

}  // namespace kvtrie
