// Brings a drive's index and its regions into step, at a start and after a failure.
#pragma once

#include <stop_token>

#include "services/metrics.h"
#include "services/storage/disk/record_copies.h"
#include "services/storage/disk/region_table.h"

namespace kvtrie {

struct RecoveredDrive {
  std::unique_ptr<BlobIndex> index;
  RegionTable regions;
};

struct RecoveryJob {
  const RegionFolder* folder = nullptr;
  const RecordCopies* copies = nullptr;
  BlobIndex::Limits limits;
  Status index_damage;                  // Set if the index is known to be damaged.
  std::function<bool(EntryId)> wanted;  // The others are erased. Without it, no blob's row is visited.
  NodeMetrics* metrics = nullptr;
  std::stop_token stop;
};

std::filesystem::path IndexPathIn(const RegionFolder& folder);

// A region that has another size than the index says is read again, by its headers alone. So an index that is lost
// costs no blob, nothing is copied, and what an interrupted recovery has done stays done.
Result<RecoveredDrive> RecoverDrive(const RecoveryJob& job);

}  // namespace kvtrie
