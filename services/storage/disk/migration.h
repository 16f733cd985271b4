#pragma once

#include "services/storage/disk/drive.h"

namespace kvtrie {

// Moves the blobs of databases of format 1 into a drive, and deletes each of their files as soon as the drive has what
// that held. The databases come with the oldest rows first. A later call finishes what a crash or a failure has left.
Status MigrateFormat1(std::span<const std::filesystem::path> databases, Drive& drive,
                      Clock::duration bad_sector_timeout);

}  // namespace kvtrie
