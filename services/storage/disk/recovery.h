// Brings a drive's index and its regions into step, at a start and after a failure.
#pragma once

#include <absl/container/btree_set.h>

#include <stop_token>

#include "services/metrics.h"
#include "services/storage/disk/region_table.h"

namespace kvtrie {

struct RecoveredDrive {
  std::unique_ptr<BlobIndex> index;
  RegionTable regions;
  absl::btree_set<EntryId> entries;
  uint64_t last_region = 0;
  uint64_t last_version = 0;
};

struct RecoveryJob {
  const RegionFolder* folder = nullptr;
  BlobIndex::Limits limits;
  Status index_damage;                  // Set if the index is known to be damaged.
  std::function<bool(EntryId)> wanted;  // The others are erased.
  NodeMetrics* metrics = nullptr;
  std::stop_token stop;
};

std::filesystem::path IndexPathIn(const RegionFolder& folder);

// A region whose bytes the index does not account for is read again, by its headers alone. So an index that is lost
// costs no blob, nothing is copied, and what an interrupted recovery has done stays done.
Result<RecoveredDrive> RecoverDrive(const RecoveryJob& job);

}  // namespace kvtrie
