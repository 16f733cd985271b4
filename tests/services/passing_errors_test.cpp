// An I/O error that passes, or a lack of descriptors, costs misses and no data. A bad sector costs its own entries.
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <atomic>

#include "services/storage/disk/disk_tier.h"
#include "tests/support/stored_prompts.h"
#include "tests/support/waiting.h"

namespace {

// Reads of the file with this inode fail, or of all files with kEveryFile.
constexpr ino_t kEveryFile = ~ino_t{0};
std::atomic<ino_t> failing_file = 0;
std::atomic<int> failures_left = 0;
std::atomic<pid_t> spared_thread = 0;

bool FailsAsPlanned(int file) {
  struct stat status{};
  const bool chosen = failing_file == kEveryFile || (fstat(file, &status) == 0 && status.st_ino == failing_file);
  if (!chosen || gettid() == spared_thread || failures_left.fetch_sub(1) <= 0) return false;
  errno = EIO;
  return true;
}

}  // namespace

// They take the place of the C library's, for RocksDB and for the regions.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::visibility("default")]] ssize_t pread(int file, void* out, size_t size, off_t offset) {
  return FailsAsPlanned(file) ? -1 : syscall(SYS_pread64, file, out, size, offset);
}

extern "C" [[gnu::visibility("default")]] ssize_t preadv(int file, const iovec* pieces, int count, off_t offset) {
  return FailsAsPlanned(file) ? -1 : syscall(SYS_preadv, file, pieces, count, offset, 0);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace kvtrie::test {
namespace {

class PassingErrors : public StoredPrompts {
 protected:
  PassingErrors() { settings.bad_sector_timeout = std::chrono::hours(1); }

  void TearDown() override {
    failing_file = 0;
    spared_thread = 0;
    StoredPrompts::TearDown();
  }

  static ino_t InodeOf(const std::filesystem::path& file) {
    struct stat status{};
    EXPECT_EQ(stat(file.c_str(), &status), 0);
    return status.st_ino;
  }

  static void FailReads(ino_t file, int count) {
    failures_left = count;
    failing_file = file;
  }

  // The errors may have hit a flush or a compaction too. RocksDB then stops, until a write has the node open it anew.
  void ExpectNothingLost() {
    uint64_t prompt = 1000 * kPrompts;
    EXPECT_TRUE(Eventually([&] { return TryWrite(++prompt, 1).ok(); }));
    EXPECT_EQ(Readable(), kPrompts);
    EXPECT_EQ(metrics.integrity_failures.Value(), 0);
    EXPECT_THAT(log.str(), testing::Not(testing::ContainsRegex("rebuilding|dropping")));
  }
};

// While it lives, this process can open no file.
class NoDescriptors {
 public:
  NoDescriptors() {
    getrlimit(RLIMIT_NOFILE, &usual_);
    const rlimit none = {0, usual_.rlim_max};
    setrlimit(RLIMIT_NOFILE, &none);
  }
  NoDescriptors(const NoDescriptors&) = delete;
  NoDescriptors& operator=(const NoDescriptors&) = delete;
  ~NoDescriptors() { setrlimit(RLIMIT_NOFILE, &usual_); }

 private:
  rlimit usual_{};
};

TEST_F(PassingErrors, ReadsThatFailForAWhileAreMisses) {
  Open();
  FailReads(kEveryFile, INT_MAX);
  for (int round = 0; round < 3; ++round) EXPECT_EQ(Readable(), 0);
  failing_file = 0;
  ExpectNothingLost();
}

TEST_F(PassingErrors, AfterOneHasStoppedRocksDbTheDiskTakesWritesAgain) {
  Open();
  spared_thread = gettid();
  FailReads(kEveryFile, INT_MAX);
  uint64_t prompt = kPrompts;
  ASSERT_TRUE(Eventually([&] { return !TryWrite(std::exchange(prompt, prompt + 200), 200).ok(); }));
  EXPECT_TRUE(Eventually([&] { return metrics.failed_drives.Value() == 1; }));
  failing_file = 0;
  ASSERT_TRUE(Eventually([&] { return TryWrite(++prompt, 1).ok(); }));
  EXPECT_EQ(metrics.failed_drives.Value(), 0);
  ExpectNothingLost();
  Open();
  EXPECT_EQ(Readable(prompt, 1), 1);
}

TEST_F(PassingErrors, ReadsWithoutDescriptorsAreMisses) {
  Open();
  {
    const NoDescriptors none;
    EXPECT_EQ(Readable(), 0);
    EXPECT_FALSE(TryWrite(kPrompts, 1).ok());
  }
  ExpectNothingLost();
}

TEST_F(PassingErrors, AStartWaitsForThemWhicheverReadFails) {
  settings.bad_sector_timeout = std::chrono::milliseconds(500);
  for (const std::filesystem::path& file : RegionsUnder(data)) {
    store.reset();
    std::filesystem::remove_all(drive / "index");
    FailReads(InodeOf(file), 2);
    Open();
    EXPECT_THAT(log.str(), testing::HasSubstr("trying again"));
    EXPECT_EQ(Readable(), kPrompts);
  }
  FailReads(kEveryFile, 3);
  Open();
  ExpectNothingLost();
}

TEST_F(PassingErrors, AStartThatRunsOutOfDescriptorsFailsAndChangesNothing) {
  settings.bad_sector_timeout = {};
  rlimit usual{};
  getrlimit(RLIMIT_NOFILE, &usual);
  for (rlimit few = {3, usual.rlim_max}; !store; ++few.rlim_cur) {
    setrlimit(RLIMIT_NOFILE, &few);
    Result<std::unique_ptr<CacheStore>> opened = CacheStore::Open(settings, metrics);
    setrlimit(RLIMIT_NOFILE, &usual);
    EXPECT_THAT(opened.status().message(), testing::AnyOf("", testing::HasSubstr("Too many open files")));
    if (opened.ok()) store = *std::move(opened);
  }
  // It may have had enough only to read.
  EXPECT_EQ(Readable(), kPrompts);
  EXPECT_THAT(log.str(), testing::Not(testing::ContainsRegex("rebuilding|dropping")));
  Open();
  ExpectNothingLost();
}

TEST_F(PassingErrors, ARecoveryThatIsInterruptedGoesOnWhereItStopped) {
  const std::vector<std::filesystem::path> regions = RegionsUnder(data);
  std::filesystem::remove_all(drive / "index");
  FailReads(InodeOf(regions[regions.size() / 2]), 1);
  EXPECT_TRUE(Fails(OpenDiskTier({{data}, settings.disk_bytes, kMiB}, metrics), Code::kUnavailable, "Input/output"));
  EXPECT_EQ(metrics.recovered_regions.Value(), regions.size() / 2);
  Open();
  EXPECT_EQ(metrics.recovered_regions.Value(), regions.size());
  EXPECT_EQ(Readable(), kPrompts);
}

TEST_F(PassingErrors, AReadThatKeepsFailingIsDamageAndDoesNotStopAStart) {
  settings.bad_sector_timeout = std::chrono::milliseconds(100);
  const std::filesystem::path kept = folder.path() / "kept";  // So that no new file gets its inode.
  std::filesystem::create_hard_link(RegionsUnder(data).front(), kept);
  std::filesystem::remove_all(drive / "index");
  FailReads(InodeOf(kept), INT_MAX);
  Open();
  EXPECT_THAT(log.str(), testing::HasSubstr("dropping the last"));
  EXPECT_THAT(Readable(), testing::AllOf(testing::Ge(kPrompts - kPromptsAFile), testing::Lt(kPrompts)));
}

TEST_F(PassingErrors, ATableThatKeepsFailingCostsNothing) {
  settings.bad_sector_timeout = std::chrono::milliseconds(100);
  const std::vector<std::filesystem::path> files = FilesUnder(drive);
  const std::filesystem::path kept = folder.path() / "kept";
  std::filesystem::create_hard_link(*std::ranges::find(files, ".sst", &std::filesystem::path::extension), kept);
  FailReads(InodeOf(kept), INT_MAX);
  Open();
  EXPECT_THAT(log.str(), testing::ContainsRegex("rebuilding.*bad sector"));
  EXPECT_EQ(Readable(), kPrompts);
}

}  // namespace
}  // namespace kvtrie::test
