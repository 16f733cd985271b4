// A node with a disk at 1, 10 and 100 times the blocks, under lookups, writes, a restart, a drop and an expiry.
// docs/performance.md has the figures.
#include <malloc.h>

#include <cstdio>
#include <ctime>
#include <future>
#include <random>

#include "common/base/limits.h"
#include "common/cluster/greeting.h"
#include "common/rpc/channel.h"
#include "common/rpc/wire.h"
#include "services/rpc/node.h"
#include "tests/benchmarks/measure.h"
#include "tests/support/checks.h"
#include "tests/support/folder.h"
#include "tests/support/made_up_blocks.h"

namespace kvtrie::test {
namespace {

constexpr uint32_t kPromptBlocks = 32;
constexpr auto kTimeout = std::chrono::minutes(10);

// Prompts take turns: of each five, one is to be dropped, one is to expire, and three are looked up.
constexpr uint64_t kTurn = 5;

WriteTerms TermsOf(const std::string& name, std::chrono::hours ttl) {
  v1::Model model;
  model.set_name(name);
  v1::Model::Field& weights = *model.add_fields();
  weights.set_name("weights");
  weights.set_value(name);
  return {.label = ModelLabel::Of(model), .ttl = ttl};
}

class LoadedNode {
 public:
  explicit LoadedNode(uint64_t blocks) : prompts_(blocks / kPromptBlocks), next_prompt_(prompts_) {
    Start();
    std::array writers = {MadeUpWriter(store(), 1, MadeUpWriter::kFrameBytes, TermsOf("dropped", kLong)),
                          MadeUpWriter(store(), 1, MadeUpWriter::kFrameBytes, TermsOf("expiring", kShort)),
                          MadeUpWriter(store(), 1, MadeUpWriter::kFrameBytes, TermsOf("kept", kLong))};
    for (uint64_t prompt = 0; prompt < prompts_; ++prompt) {
      MadeUpWriter& writer = writers.at(std::min<uint64_t>(prompt % kTurn, 2));
      for (uint32_t block = 0; block < kPromptBlocks; ++block) writer.Write(prompt, block);
      if (prompt % 256 == 0) Must(store().Sync(After(kTimeout)));
    }
    Must(store().Sync(After(kTimeout)));
  }

  // Prints the seconds of CPU up to the first hit, of a prompt drawn at random, and up to the end of the load. The
  // memory is all that the process has gained by then, RocksDB's caches included.
  void ReportRestart() {
    channel_.reset();
    node_.reset();
    malloc_trim(0);
    const uint64_t resident = ResidentBytes();
    const std::clock_t before = std::clock();
    const auto spent = [before] { return static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC; };
    Start();
    AskNode(Request(engine_));
    const double first_hit = spent();
    const v1::LookupRequest second = Request(engine_);
    const double lookup = Seconds([&] { AskNode(second); });
    Must(store().AwaitLoaded(After(kTimeout)));
    std::printf("| %lu | %.2f | %.1f | %.1f | %lu |\n", blocks(), first_hit, 1e3 * lookup, spent(),
                (ResidentBytes() - resident) / blocks());
  }

  // The seconds of a lookup in the store, with its lease and the eviction policy's training, when so many threads ask.
  double TimeLookups(size_t threads) {
    const size_t each = SizeOf(2000, 10);
    const auto ask = [&](uint64_t seed) {
      std::mt19937_64 engine(seed);
      v1::LookupRequest::Strand prompt;
      prompt.set_paths(kPromptBlocks);
      prompt.set_tokens(kPromptBlocks * kBlockTokens);
      const std::array<const v1::LookupRequest::Strand*, 1> prompts = {&prompt};
      for (size_t count = 0; count < each; ++count) {
        const std::vector<BlockPath> paths = PathsOfKept(engine);
        const LookupAnswer answer =
            Must(store().Lookup(PatientCaller(), paths, {.lease = kTimeout, .origins = {prompts}}));
        if (answer.matches.back().end != paths.back().range.end) throw std::runtime_error("a miss");
        Must(store().Release(PatientCaller(), {&answer.lease, 1}, {}));
      }
    };
    const double seconds = Seconds([&] {
      std::vector<std::future<void>> asking(threads);
      for (auto& one : asking) one = std::async(std::launch::async, ask, engine_());
      for (auto& one : asking) one.get();
    });
    return seconds / static_cast<double>(each * threads);
  }

  // Prints the 99.9th percentile and the longest of the lookups over gRPC, in ms, and how long each load took.
  void ReportTails() {
    const auto rest = [] { std::this_thread::sleep_for(std::chrono::milliseconds(SizeOf(3000, 10))); };
    ReportTail("at rest", rest);
    ReportTail("a fifth is dropped and wiped", [&] {
      v1::Tombstone drop;
      drop.set_model("dropped");
      if (store().Drop(drop) == 0) throw std::runtime_error("nothing was dropped");
      Must(store().Wipe(After(kTimeout)));
    });
    ReportTail("a fifth expires", [&] {
      time_.Advance(2 * kShort);
      while (store().Models().size() > 1) std::this_thread::sleep_for(std::chrono::milliseconds(10));
      Must(store().Wipe(After(kTimeout)));
    });
    ReportTail("a fifth is written", [&] {
      MadeUpWriter writer(store(), 1, MadeUpWriter::kFrameBytes, TermsOf("kept", kLong));
      for (; next_prompt_ < prompts_ + prompts_ / kTurn; ++next_prompt_) {
        for (uint32_t block = 0; block < kPromptBlocks; ++block) writer.Write(next_prompt_, block);
      }
      Must(store().Sync(After(kTimeout)));
    });
    ReportTail("at rest again", rest);
  }

  [[nodiscard]] uint64_t blocks() const { return prompts_ * kPromptBlocks; }

 private:
  static constexpr std::chrono::hours kShort{24};
  static constexpr std::chrono::hours kLong{2400};

  CacheStore& store() { return node_->store(); }

  void Start() {
    NodeSettings settings = {.listen = "127.0.0.1:0", .data_dirs = {folder_.path()}, .memory_bytes = 16 * kGiB};
    settings.disk_bytes = 64 * kGiB;
    settings.time = &time_;
    node_ = Must(Node::Start(settings));
    channel_ = std::make_shared<Channel>(node_->address(), loop_);
  }

  std::vector<BlockPath> PathsOfKept(std::mt19937_64& engine) const {
    const uint64_t prompt = engine() % (prompts_ / kTurn) * kTurn + 2 + engine() % 3;
    std::vector<BlockPath> paths(kPromptBlocks);
    for (uint32_t block = 0; block < kPromptBlocks; ++block) paths[block] = MadeUpPath(prompt, block);
    return paths;
  }

  v1::LookupRequest Request(std::mt19937_64& engine) const {
    v1::LookupRequest request;
    *request.mutable_greeting() = GreetingFor("");
    request.set_lease_milliseconds(10);
    for (const BlockPath& path : PathsOfKept(engine)) AddToWire(path, *request.mutable_paths());
    v1::LookupRequest::Strand& prompt = *request.add_strands();
    prompt.set_paths(kPromptBlocks);
    prompt.set_tokens(kPromptBlocks * kBlockTokens);
    return request;
  }

  void AskNode(const v1::LookupRequest& request) {
    const v1::LookupResponse response = Must(channel_->Ask<v1::LookupResponse>(request, After(kTimeout)).get());
    if (Must(FromWire(response, kPromptBlocks)).back().end != kPromptBlocks * kBlockTokens)
      throw std::runtime_error("a miss");
  }

  void ReportTail(const char* name, const std::function<void()>& load) {
    std::future<double> loading = std::async(std::launch::async, Seconds, load);
    std::vector<double> seconds;
    while (seconds.empty() || loading.wait_for(Clock::duration()) != std::future_status::ready) {
      const v1::LookupRequest request = Request(engine_);
      seconds.push_back(Seconds([&] { AskNode(request); }));
    }
    std::ranges::sort(seconds);
    std::printf("| %lu | %s | %.1f | %zu | %.2f | %.2f | %.1f |\n", blocks(), name, loading.get(), seconds.size(),
                1e3 * Median(seconds), 1e3 * seconds[seconds.size() * 999 / 1000], 1e3 * seconds.back());
  }

  const uint64_t prompts_;
  uint64_t next_prompt_;
  std::mt19937_64 engine_{5};
  TemporaryFolder folder_;
  TimeSource time_;
  std::unique_ptr<Node> node_;
  RpcLoop loop_;
  std::shared_ptr<Channel> channel_;
};

// Until RocksDB has compacted what was written.
void AwaitIdleness() {
  for (std::clock_t before = 0; std::clock() - before > CLOCKS_PER_SEC / 10;) {
    before = std::clock();
    std::this_thread::sleep_for(std::chrono::milliseconds(SizeOf(1000, 1)));
  }
}

void Run(uint64_t fewest) {
  std::array<std::unique_ptr<LoadedNode>, 3> nodes;
  for (uint64_t blocks = fewest; auto& node : nodes)
    node = std::make_unique<LoadedNode>(std::exchange(blocks, 10 * blocks));
  AwaitIdleness();
  // Before the restart, which would put each prompt's entries side by side in memory.
  std::puts("| Blocks | Lookup, µs | Against the fewest blocks | Two threads' rate over one's |");
  for (const auto& node : nodes) {
    const auto one = [&] { return node->TimeLookups(1); };
    const Comparison sizes = Interleave(21, one, [&] { return nodes[0]->TimeLookups(1); });
    const Comparison threads = Interleave(21, one, [&] { return node->TimeLookups(2); });
    std::printf("| %lu | %.1f | %.2f | %.2f (%.2f to %.2f) |\n", node->blocks(), 1e6 * sizes.first, sizes.ratio,
                threads.ratio, threads.low_ratio, threads.high_ratio);
  }
  std::puts("| Blocks | First hit, s of CPU | A lookup meanwhile, ms | All loaded, s of CPU | Bytes a block |");
  for (const auto& node : nodes) node->ReportRestart();
  std::puts("| Blocks | While | Seconds | Lookups | Median, ms | 99.9th percentile, ms | Longest, ms |");
  for (const auto& node : nodes) node->ReportTails();
}

}  // namespace
}  // namespace kvtrie::test

int main(int count, char** arguments) try {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  kvtrie::test::Run(kvtrie::test::Counts({arguments + 1, arguments + count}, std::array{50'000U})[0]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "scale_benchmark [FEWEST_BLOCKS]: %s\n", error.what());
  return EXIT_FAILURE;
}
