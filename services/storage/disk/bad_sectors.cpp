#include "services/storage/disk/bad_sectors.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <map>

#include "common/base/mutex.h"

namespace kvtrie {
namespace {

// A failure that has not been seen again for this long has passed, as has the distrust of a folder.
constexpr auto kMemory = std::chrono::minutes(10);
constexpr size_t kMostSuspects = 4096;

struct FailedReads {
  struct Suspect {
    Clock::time_point first;
    Clock::time_point last;
  };

  std::atomic<bool> any = false;  // So that sound reads take no lock.
  Mutex mutex;
  std::map<std::pair<std::filesystem::path, uint64_t>, Suspect> suspects KVTRIE_GUARDED_BY(mutex);
  std::map<std::filesystem::path, Deadline> distrusted KVTRIE_GUARDED_BY(mutex);  // By data folder.
};

FailedReads failed_reads;

// A read may be served from the page cache, so only a write shows that the device is there.
bool TakesWrites(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "write-probe";
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_DSYNC | O_CLOEXEC, S_IRUSR | S_IWUSR);
  const bool works = (file >= 0 && write(file, "", 1) == 1) || errno == ENOSPC || errno == EDQUOT;
  if (file >= 0) close(file);
  unlink(path.c_str());
  return works;
}

}  // namespace

bool IsBadSector(const std::filesystem::path& file, uint64_t offset, Clock::duration timeout) {
  const std::filesystem::path database = file.parent_path();
  const bool takes_writes = TakesWrites(database);
  const Clock::time_point now = Clock::now();
  const MutexLock lock(failed_reads.mutex);
  auto& suspects = failed_reads.suspects;
  std::erase_if(suspects, [&](const auto& one) { return !takes_writes || one.second.last + kMemory < now; });
  if (!takes_writes) return false;
  Deadline& distrusted = failed_reads.distrusted[database.parent_path()];
  if (now < distrusted) return true;
  if (suspects.size() == kMostSuspects && !suspects.contains({file, offset})) return false;
  FailedReads::Suspect& suspect = suspects.try_emplace({file, offset}, FailedReads::Suspect{now}).first->second;
  suspect.last = now;
  failed_reads.any = true;
  if (now - suspect.first < timeout) return false;
  distrusted = now + kMemory;
  return true;
}

bool AnyReadHasFailed() { return failed_reads.any; }

void NoteSoundRead(const std::filesystem::path& file, uint64_t offset) {
  const MutexLock lock(failed_reads.mutex);
  failed_reads.suspects.erase({file, offset});
  failed_reads.any = !failed_reads.suspects.empty();
}

}  // namespace kvtrie
