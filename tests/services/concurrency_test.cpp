// Lookups, which take no lock of the whole store, beside all that changes it.
#include <future>

#include "tests/support/made_up_blocks.h"
#include "tests/support/random.h"

namespace kvtrie::test {
namespace {

using namespace std::chrono_literals;

class Concurrency : public testing::TestWithParam<PolicyChoice> {
 protected:
  static constexpr uint32_t kBlocks = 4;
  static constexpr uint64_t kPrompts = 3000;

  // Returns how many blocks it hit. Each can be read while the lease lasts.
  uint64_t ReadUnderLease(uint64_t prompt) {
    std::vector<BlockPath> paths(kBlocks);
    for (uint32_t block = 0; block < kBlocks; ++block) paths[block] = MadeUpPath(prompt, block);
    v1::LookupRequest::Strand whole;
    whole.set_paths(kBlocks);
    whole.set_tokens(kBlocks * kBlockTokens);
    const std::array<const v1::LookupRequest::Strand*, 1> prompts = {&whole};
    const LookupAnswer answer = Must(store->Lookup(PatientCaller(), paths, {.lease = 1min, .origins = {prompts}}));
    uint64_t hits = 0;
    for (uint32_t block = 0; block < kBlocks; ++block) {
      if (answer.matches[block].end < paths[block].range.end) continue;
      ++hits;
      const std::vector<Delivery> segments = store->Resolve(PatientCaller(), {&paths[block], 1}, nullptr);
      if (leases_hold) {
        EXPECT_TRUE(segments.size() == 1 && store->FramesOf(segments[0]).ok()) << prompt;
      }
    }
    Must(store->Release(PatientCaller(), {&answer.lease, 1}, {}));
    return hits;
  }

  // Two readers follow a writer that keeps a full node evicting, and does `meanwhile` after each hundred prompts.
  void Run(const std::function<void()>& meanwhile) {
    std::atomic<uint64_t> written = 0;
    const auto read = [&](uint32_t seed) {
      Random random(seed);
      uint64_t hits = 0;
      for (uint64_t latest = 0; latest < kPrompts; latest = written)
        hits += ReadUnderLease(latest - random.Between<uint64_t>(0, std::min<uint64_t>(latest, 150)));
      return hits;
    };
    std::array readers = {std::async(std::launch::async, read, 1), std::async(std::launch::async, read, 2)};
    MadeUpWriter writer(*store, 2, 4096);
    for (; written < kPrompts; ++written) {
      for (uint32_t block = 0; block < kBlocks; ++block) std::ignore = writer.TryWrite(written, block);
      if (written % 100 == 99) meanwhile();
    }
    EXPECT_GT(readers[0].get() + readers[1].get(), 0);
    EXPECT_EQ(metrics.leased_bytes.Value(), 0);
  }

  bool leases_hold = true;
  TimeSource time;
  prometheus::Registry registry;
  NodeMetrics metrics{registry};
  const std::unique_ptr<CacheStore> store =
      Must(CacheStore::Open({.memory_bytes = kMinMemoryBytes, .policy = GetParam(), .time = &time}, metrics));
};

INSTANTIATE_TEST_SUITE_P(Policies, Concurrency, testing::Values(PolicyChoice::kReuse, PolicyChoice::kLru));

TEST_P(Concurrency, NothingThatALookupHasLeasedIsEvicted) {
  Run([] {});
  EXPECT_GT(metrics.evictions.Value(), kPrompts);
  EXPECT_EQ(metrics.refused_leases.Value(), 0);
}

TEST_P(Concurrency, EntriesAreDroppedAndExpireUnderLookupsAndLeaveNothingBehind) {
  leases_hold = false;
  const auto drop_all = [this] {
    v1::Tombstone drop;
    drop.set_tenant(kDefaultTenant);
    store->Drop(drop);
  };
  int turn = 0;
  Run([&] { ++turn % 2 == 0 ? drop_all() : time.Advance(25h); });
  EXPECT_GT(metrics.expirations.Value(), 0);
  drop_all();
  EXPECT_EQ(metrics.stored_bytes.Value(), 0);
  EXPECT_EQ(metrics.memory_bytes.Value(), 0);
}

}  // namespace
}  // namespace kvtrie::test
