// Tells a bad sector, which is damage, from an I/O error that passes, which must cost no data.
#pragma once

#include <filesystem>

#include "common/base/deadline.h"

namespace kvtrie {

// Notes that a read failed with EIO. True once the same read has kept failing for `timeout` on a device that takes
// writes, and for a while afterwards for any read in that folder. It remembers across openings of a folder. Any thread
// may call.
bool IsBadSector(const std::filesystem::path& file, uint64_t offset, Clock::duration timeout);

// While it is false, no sound read need be noted.
bool AnyReadHasFailed();
void NoteSoundRead(const std::filesystem::path& file, uint64_t offset);

}  // namespace kvtrie
