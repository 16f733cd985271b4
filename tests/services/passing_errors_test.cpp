// An I/O error that passes, or a lack of descriptors, costs misses and no data. A bad sector costs its own entries.
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "tests/support/stored_prompts.h"
#include "tests/support/waiting.h"

namespace {

// Reads of the file with this inode fail, or of all files with kEveryFile.
constexpr ino_t kEveryFile = ~ino_t{0};
std::atomic<ino_t> failing_file = 0;
std::atomic<int> failures_left = 0;
std::atomic<pid_t> spared_thread = 0;

}  // namespace

// It takes the place of the C library's for RocksDB.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::visibility("default")]] ssize_t pread(int file, void* out, size_t size, off_t offset) {
  struct stat status{};
  const bool chosen = failing_file == kEveryFile || (fstat(file, &status) == 0 && status.st_ino == failing_file);
  if (!chosen || gettid() == spared_thread || failures_left.fetch_sub(1) <= 0)
    return syscall(SYS_pread64, file, out, size, offset);
  errno = EIO;
  return -1;
}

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

  static void FailReads(ino_t file, int count) {
    failures_left = count;
    failing_file = file;
  }

  // The errors may have hit a flush or a compaction too. RocksDB then stops, until a write has the node open it anew.
  void ExpectNothingLost() {
    uint64_t prompt = 10 * kPrompts;
    EXPECT_TRUE(Eventually([&] { return TryWrite(++prompt, 1).ok(); }));  // A rebuild would begin with a flush.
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
  spared_thread = gettid();
  FailReads(kEveryFile, INT_MAX);
  Open();
  uint64_t prompt = kPrompts;
  ASSERT_TRUE(Eventually([&] { return !TryWrite(++prompt, 1).ok(); }));
  failing_file = 0;
  ASSERT_TRUE(Eventually([&] { return TryWrite(++prompt, 1).ok(); }));
  ExpectNothingLost();
  Open();
  EXPECT_EQ(Readable(prompt, 1), 1);
}

TEST_F(PassingErrors, ReadsWithoutDescriptorsAreMisses) {
  Open();
  Write(2 * kPrompts, 100);
  // A write that takes all the memory leaves those in a file that has not been opened for reading.
  const Caller hasty = {"default", Clock::now()};
  const SharedPendingWrite large = Must(store->BeginWrite(hasty, Digest(), std::make_shared<const WriteTerms>()));
  for (auto size = static_cast<uint32_t>(settings.memory_bytes);
       !SyncWait(store->Reserve(hasty, *large, {0, size})).ok();)
    size -= 4096;
  store->Abandon(hasty, {&large, 1});
  {
    const NoDescriptors none;
    EXPECT_LT(Readable(2 * kPrompts, 100), 100);
  }
  EXPECT_EQ(Readable(2 * kPrompts, 100), 100);
  ExpectNothingLost();
}

TEST_F(PassingErrors, AStartWaitsForThemWhicheverReadFails) {
  settings.bad_sector_timeout = std::chrono::milliseconds(500);
  for (const auto& file : std::filesystem::directory_iterator(database)) {
    struct stat status{};
    if (stat(file.path().c_str(), &status) != 0 || !file.path().string().ends_with(".blob")) continue;
    FailReads(status.st_ino, 2);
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

TEST_F(PassingErrors, AReadThatKeepsFailingIsDamageAndDoesNotStopAStart) {
  settings.bad_sector_timeout = std::chrono::milliseconds(100);
  struct stat status{};
  const std::filesystem::path kept = folder.path() / "kept";  // So that no new file gets its inode.
  std::filesystem::create_hard_link(Must(BlobFilesIn(database)).begin()->second, kept);
  ASSERT_EQ(stat(kept.c_str(), &status), 0);
  FailReads(status.st_ino, INT_MAX);
  Open();
  EXPECT_THAT(log.str(), testing::ContainsRegex("rebuilding.*bad sector"));
  failing_file = 0;
  EXPECT_GE(Readable(), kPrompts - kPromptsAFile);
}

}  // namespace
}  // namespace kvtrie::test
