// Decides whether some data folders are together one node's.
#pragma once

#include "services/storage/disk/data_folder.h"
#include "services/storage/disk/disk_key.h"

namespace kvtrie {

struct ClaimedFolder {
  DataFolder folder;
  uint32_t slot = 0;
  std::filesystem::path drive;
};

// Empty folders become new drives. It changes nothing unless it accepts them all. `key` may be null.
Result<std::vector<ClaimedFolder>> ClaimFolders(std::span<const std::filesystem::path> paths, const DiskKey* key,
                                                bool allow_missing);

}  // namespace kvtrie
