#pragma once

#include <functional>

#include "services/storage/disk/data_folder.h"
#include "services/storage/disk/database.h"

namespace kvtrie {

// Replaces the folder's database, which must be closed, by one with every wanted blob that is whole in its blob files.
// Those do not say what was erased. It needs room for one more file, and a later call finishes what a crash left.
Result<OpenedDatabase> RebuildDatabase(const rocksdb::Options& options, const DataFolder& folder,
                                       Clock::duration bad_sector_timeout, const std::function<bool(EntryId)>& wanted);

}  // namespace kvtrie
