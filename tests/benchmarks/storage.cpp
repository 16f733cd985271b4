// A node's storage, against the plainest way to do the same work. docs/performance.md has the figures.
#include <fcntl.h>
#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <deque>
#include <fstream>
#include <functional>
#include <numeric>
#include <random>

#include "common/base/limits.h"
#include "common/cluster/greeting.h"
#include "common/rpc/channel.h"
#include "common/rpc/wire.h"
#include "services/rpc/node.h"
#include "services/storage/disk/disk_tier.h"
#include "services/storage/tiered_store.h"
#include "tests/benchmarks/measure.h"
#include "tests/support/checks.h"
#include "tests/support/folder.h"
#include "tests/support/forgetful_tier.h"
#include "tests/support/made_up_blocks.h"

namespace kvtrie::test {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kSmallValue = uint64_t{256} << 10;
constexpr uint64_t kLargeValue = 4 * kMiB;
constexpr uint64_t kDiskSetBytes = 512 * kMiB;
constexpr uint64_t kReadMemoryBytes = 128 * kMiB;
constexpr uint64_t kPutMemoryBytes = 512 * kMiB;
constexpr auto kTimeout = std::chrono::minutes(1);

void DropPageCache(const fs::path& folder) {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    const int file = open(entry.path().c_str(), O_RDONLY);
    fdatasync(file);
    posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
    close(file);
  }
}

// The same values in a disk tier and in one plain file. Each starts with its number.
class DiskReads {
 public:
  explicit DiskReads(uint64_t size) : size_(size) {
    std::unique_ptr<Tier> tier =
        Must(OpenDiskTier({{folder_.path() / "tier"}, 16 * kDiskSetBytes, 256 * kMiB}, metrics_));
    std::ofstream plain(folder_.path() / "plain", std::ios::binary);
    Bytes value(size);
    std::ranges::generate(value, std::mt19937(1));
    for (uint64_t number = 0; number < count(); ++number) {
      std::memcpy(value.data(), &number, sizeof(number));
      Must(tier->Write({number + 1, 0}, value));
      plain << AsText(value);
    }
    Must(tier->Flush());
    plain.close();
    DropPageCache(folder_.path());  // So that both come into it in the same way.
    for (const fs::path& region : RegionsUnder(folder_.path())) ContentsOf(region);  // The tier may read past it.
    store_.emplace(kReadMemoryBytes, std::move(tier), metrics_);
  }

  void Report(bool cold, bool shuffled) {
    std::vector<uint64_t> order(count());
    std::iota(order.begin(), order.end(), 0);
    if (shuffled) std::ranges::shuffle(order, std::mt19937(2));
    const auto pass = [&](const std::function<ByteSpan(uint64_t)>& read) {
      if (cold) DropPageCache(folder_.path());
      return Seconds([&] {
        for (const uint64_t number : order) {
          if (FieldReader(read(number)).Read<uint64_t>() != number) throw std::runtime_error("a wrong value");
        }
      });
    };
    const int file = open((folder_.path() / "plain").c_str(), O_RDONLY);
    // As much memory, on the same kind of pages, as the tier reads into.
    TieredStore spare(2 * kReadMemoryBytes, nullptr, metrics_);
    const std::shared_ptr<Blob> pool = Must(spare.Allocate(kReadMemoryBytes, Clock::now()));
    uint64_t turn = 0;
    uint64_t stride = size_;
    const auto read_plain = [&](uint64_t number) {
      const std::span<uint8_t> out = pool->bytes().subspan(turn++ * stride % kReadMemoryBytes, size_);
      if (pread(file, out.data(), size_, static_cast<off_t>(number * size_)) != std::ssize(out)) {
        throw std::runtime_error("a short read");
      }
      return out;
    };
    SharedBlob blob;
    const auto read_tier = [&](uint64_t number) {
      blob = Must(store_->Get({number + 1, 0}, size_, After(kTimeout), Verify::kByReader));
      return blob->bytes();
    };
    // The first pass leaves in memory only what the later ones come to last.
    pass(read_tier);
    pass(read_plain);
    const double from_memory = metrics_.memory_reads.Value();
    const auto compare = [&] {
      return Interleave(cold ? 7 : 15, [&] { return pass(read_plain); }, [&] { return pass(read_tier); });
    };
    const Comparison seconds = compare();
    // A read that keeps nothing can use one buffer, which stays in the CPU's cache.
    stride = 0;
    const std::string against_one_buffer = cold ? "" : Concat(std::round(compare().ratio * 100) / 100);
    close(file);
    if (metrics_.memory_reads.Value() != from_memory) throw std::runtime_error("memory served a read");
    std::printf("| %lu KiB | %s | %s | %.1f | %.1f | %.2f (%.2f to %.2f) | %s |\n", size_ >> 10, cold ? "cold" : "warm",
                shuffled ? "shuffled" : "as written", kDiskSetBytes / 1e9 / seconds.first,
                kDiskSetBytes / 1e9 / seconds.second, seconds.ratio, seconds.low_ratio, seconds.high_ratio,
                against_one_buffer.c_str());
  }

 private:
  [[nodiscard]] uint64_t count() const { return kDiskSetBytes / size_; }

  uint64_t size_;
  TemporaryFolder folder_;
  prometheus::Registry registry_;
  NodeMetrics metrics_{registry_};
  std::optional<TieredStore> store_;
};

void ReportDiskReads() {
  std::puts("| Value | Page cache | Order | pread, GB/s | Disk tier, GB/s | Ratio | Against one buffer |");
  for (const uint64_t size : SizeOf<std::vector<uint64_t>>({kSmallValue, kLargeValue}, {kLargeValue})) {
    DiskReads reads(size);
    for (const bool cold : {false, true}) {
      for (const bool shuffled : {false, true}) reads.Report(cold, shuffled);
    }
  }
}

// Copies values of sizes between the two into new buffers, and lets go of the oldest to stay inside the budget.
class Churn {
 public:
  using Allocator = std::function<std::shared_ptr<uint8_t>(uint64_t)>;

  Churn(uint64_t smallest, uint64_t largest, Allocator allocate)
      : sizes_(smallest, largest), allocate_(std::move(allocate)), value_(largest, 1) {}

  // The seconds for one budget's worth.
  double Pass() {
    const int64_t faults = Faults();
    const double seconds = Seconds([&] {
      for (uint64_t written = 0; written < kPutMemoryBytes;) written += PutOne();
    });
    faults_per_mib_ = static_cast<double>((Faults() - faults) * kMiB) / kPutMemoryBytes;
    return seconds;
  }

  [[nodiscard]] double faults_per_mib() const { return faults_per_mib_; }

 private:
  static int64_t Faults() {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_minflt;
  }

  uint64_t PutOne() {
    const uint64_t size = sizes_(engine_);
    for (held_ += size + Blob::kOverheadBytes; held_ > kPutMemoryBytes; blobs_.pop_front()) {
      held_ -= blobs_.front().second + Blob::kOverheadBytes;
    }
    std::memcpy(blobs_.emplace_back(allocate_(size), size).first.get(), value_.data(), size);
    return size;
  }

  std::mt19937 engine_{3};
  std::uniform_int_distribution<uint64_t> sizes_;
  Allocator allocate_;
  Bytes value_;
  std::deque<std::pair<std::shared_ptr<uint8_t>, uint64_t>> blobs_;
  uint64_t held_ = 0;
  double faults_per_mib_ = 0;
};

void ReportPuts(uint64_t smallest, uint64_t largest, bool filling) {
  const auto pass = [&](bool ours, double& faults) {
    prometheus::Registry registry;
    NodeMetrics metrics(registry);
    TieredStore store(kPutMemoryBytes, nullptr, metrics);
    Churn churn(smallest, largest, [&](uint64_t size) -> std::shared_ptr<uint8_t> {
      if (!ours) return {static_cast<uint8_t*>(std::malloc(size)), std::free};
      const std::shared_ptr<Blob> blob = Must(store.Allocate(size, Clock::now()));
      return {blob, blob->bytes().data()};
    });
    malloc_trim(0);
    for (int round = 0; !filling && round < 2; ++round) churn.Pass();
    const double seconds = churn.Pass();
    faults = churn.faults_per_mib();
    return seconds;
  };
  double malloc_faults = 0;
  double our_faults = 0;
  const Comparison seconds =
      Interleave(7, [&] { return pass(false, malloc_faults); }, [&] { return pass(true, our_faults); });
  std::printf("| %lu to %lu KiB | %s | %.1f, %.1f | %.1f, %.1f | %.2f |\n", smallest >> 10, largest >> 10,
              filling ? "filling" : "full", kPutMemoryBytes / 1e9 / seconds.first, malloc_faults,
              kPutMemoryBytes / 1e9 / seconds.second, our_faults, seconds.ratio);
}

void ReportPuts() {
  std::puts("| Values | Memory | malloc: GB/s, faults a MiB | Blobs: GB/s, faults a MiB | Ratio |");
  for (const bool filling : {true, false}) {
    ReportPuts(kSmallValue, kSmallValue, filling);
    ReportPuts(kLargeValue, kLargeValue, filling);
    ReportPuts(kSmallValue, kLargeValue, filling);
  }
}

// With the allocator's own headers and rounding.
double HeapBytes() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<double>(heap.uordblks + heap.hblkhd);
}

// Hash tables grow in steps, so it takes the worst of ten sizes over one doubling.
void ReportIndexSize(uint32_t parts) {
  constexpr uint64_t kMemory = kGiB;
  constexpr uint64_t kBlocks = 40'000;
  prometheus::Registry registry;
  NodeMetrics metrics(registry);
  CacheStore store(kMemory, std::make_unique<ForgetfulTier>(kGiB << 10), metrics);
  MadeUpWriter writer(store, parts);
  const double before = HeapBytes();
  double most = 0;
  double charged = 0;
  double frame = 0;
  for (uint64_t blocks = 1; blocks <= kBlocks; ++blocks) {
    writer.Write(blocks / 8, blocks % 8);
    if (blocks % (kBlocks / 20) != 0) continue;
    Must(store.Sync(After(kTimeout)));
    const double with_frames = HeapBytes();
    // Taking all the memory that the index leaves evicts every frame.
    const Caller hasty = {"default", Clock::now()};
    const SharedPendingWrite large = Must(store.BeginWrite(hasty, Digest(), std::make_shared<const WriteTerms>()));
    for (uint32_t size = kMemory; !SyncWait(store.Reserve(hasty, *large, {0, size})).ok();) size -= 4096;
    store.Abandon(hasty, {&large, 1});
    frame = (with_frames - HeapBytes()) / (kBlocks / 20.0 * parts) - MadeUpWriter::kFrameBytes;
    if (frame <= 0) throw std::runtime_error("frames are left");
    if (blocks > kBlocks / 2) most = std::max(most, (HeapBytes() - before) / static_cast<double>(blocks));
    charged = metrics.memory_bytes.Value() / static_cast<double>(blocks);
  }
  if (metrics.segments.Value() != kBlocks) throw std::runtime_error("blocks were evicted");
  std::printf("| %u | %.0f | %.0f | %.0f |\n", parts, most, charged, frame);
}

void ReportIndexSize() {
  std::puts("| Parts | Bytes a block | Charged to the budget | More for each frame in memory |");
  for (const uint32_t parts : SizeOf<std::vector<uint32_t>>({1, 8, 32, 64, 160}, {1})) ReportIndexSize(parts);
}

// Prompts of 128,000 tokens, whose blocks arrived mixed with those of all the others, as on a node that has run long.
class FilledNode {
 public:
  static constexpr uint32_t kPromptBlocks = 500;

  explicit FilledNode(uint64_t blocks) : prompts_(blocks / kPromptBlocks) {
    MadeUpWriter writer(node_->store(), 1);
    std::vector<uint64_t> turns(blocks);
    for (uint64_t turn = 0; turn < blocks; ++turn) turns[turn] = turn % prompts_;
    std::ranges::shuffle(turns, engine_);
    std::vector<uint32_t> written(prompts_);
    for (const uint64_t prompt : turns) writer.Write(prompt, written[prompt]++);
  }

  // The median seconds of a lookup that hits in full and takes a lease, as a reader's does, for prompts drawn evenly.
  double TimeLookups(bool by_grpc) {
    std::vector<BlockPath> paths(kPromptBlocks);
    std::vector<double> seconds(101);
    for (double& one : seconds) {
      const uint64_t prompt = engine_() % prompts_;
      for (uint32_t block = 0; block < kPromptBlocks; ++block) paths[block] = MadeUpPath(prompt, block);
      LookupAnswer answer;
      one = Seconds([&] { answer = by_grpc ? AskNode(paths) : AskStore(paths); });
      if (answer.matches.back().end != paths.back().range.end || answer.lease == 0) throw std::runtime_error("a miss");
      Must(node_->store().Release(PatientCaller(), {&answer.lease, 1}, {}));
    }
    std::ranges::sort(seconds);
    return seconds[seconds.size() / 2];
  }

 private:
  LookupAnswer AskStore(std::span<const BlockPath> paths) {
    return Must(node_->store().Lookup(PatientCaller(), paths, {.lease = kTimeout}));
  }

  LookupAnswer AskNode(std::span<const BlockPath> paths) {
    v1::LookupRequest request;
    *request.mutable_greeting() = GreetingFor("");
    request.set_lease_milliseconds(60'000);
    for (const BlockPath& path : paths) AddToWire(path, *request.mutable_paths());
    const v1::LookupResponse response = Must(channel_->Ask<v1::LookupResponse>(request, After(kTimeout)).get());
    return {Must(FromWire(response, paths.size())), response.lease()};
  }

  uint64_t prompts_;
  std::mt19937_64 engine_{4};
  std::unique_ptr<Node> node_ = Must(Node::Start({.listen = "127.0.0.1:0", .memory_bytes = 8 * kGiB}));
  RpcLoop loop_;
  std::shared_ptr<Channel> channel_ = std::make_shared<Channel>(node_->address(), loop_);
};

void ReportLookups() {
  std::puts("| Blocks | Where | Microseconds | At ten times the blocks | Ratio |");
  auto smaller = std::make_unique<FilledNode>(1000);
  for (uint64_t blocks = 1000; blocks <= SizeOf(100'000U, 1000U); blocks *= 10) {
    auto larger = std::make_unique<FilledNode>(10 * blocks);
    for (const bool by_grpc : {true, false}) {
      const Comparison seconds =
          Interleave(21, [&] { return larger->TimeLookups(by_grpc); }, [&] { return smaller->TimeLookups(by_grpc); });
      std::printf("| %lu | %s | %.0f | %.0f | %.2f (%.2f to %.2f) |\n", blocks, by_grpc ? "over gRPC" : "in the index",
                  seconds.second * 1e6, seconds.first * 1e6, seconds.ratio, seconds.low_ratio, seconds.high_ratio);
    }
    smaller = std::move(larger);
  }
}

}  // namespace
}  // namespace kvtrie::test

int main(int count, char** arguments) {
  const std::map<std::string, void (*)()> reports = {{"disk", kvtrie::test::ReportDiskReads},
                                                     {"memory", kvtrie::test::ReportPuts},
                                                     {"index", kvtrie::test::ReportIndexSize},
                                                     {"lookups", kvtrie::test::ReportLookups}};
  const auto report = reports.find(count == 2 ? arguments[1] : "");
  if (report == reports.end()) {
    std::puts("usage: storage_benchmark disk|memory|index|lookups");
    return EXIT_FAILURE;
  }
  report->second();
  return EXIT_SUCCESS;
}
