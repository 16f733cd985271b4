#include "services/shard/shards.h"

#include <algorithm>

namespace kvtrie {
namespace {

constexpr uint64_t kMostEntriesOfShard = 2048;
constexpr uint64_t kFewestShards = 64;
constexpr size_t kPathsAtOnce = 32;

// Unless told of that instruction, g++ has the line come shared, and the write then waits for the core that had it.
void PrefetchToWrite(const void* begin, size_t size) {
  constexpr size_t kLine = 64;
  for (size_t offset = 0; offset < size; offset += kLine) {
    const char* const line = static_cast<const char*>(begin) + offset;
#ifdef __x86_64__
    asm volatile("prefetchw (%0)" : : "r"(line));
#else
    __builtin_prefetch(line, 1);
#endif
  }
}

// Each once, and in one order.
class ReadLocks {
 public:
  explicit ReadLocks(std::span<Shard* const> shards) : held_(std::span(sorted_).first(shards.size())) {
    std::ranges::copy(shards, held_.begin());
    std::ranges::sort(held_);
    held_ = held_.first(held_.size() - std::ranges::unique(held_).size());
    for (Shard* const shard : held_) shard->mutex.lock_shared();
  }
  ReadLocks(const ReadLocks&) = delete;
  ReadLocks& operator=(const ReadLocks&) = delete;
  ~ReadLocks() {
    for (Shard* const shard : held_) shard->mutex.unlock_shared();
  }

 private:
  std::array<Shard*, kPathsAtOnce> sorted_{};
  std::span<Shard*> held_;
};

}  // namespace

Shards::Shards(uint64_t most_entries)
    : shards_(std::bit_ceil(std::max(most_entries / kMostEntriesOfShard, kFewestShards))) {}

Shard& Shards::Of(TenantNumber tenant, const Link& placement_key) {
  const auto halves = std::bit_cast<std::array<uint64_t, 2>>(placement_key);
  return shards_[absl::HashOf(tenant, halves[0], halves[1]) & (shards_.size() - 1)];
}

// In stages, so that the paths wait for main memory together.
void Shards::Read(TenantNumber tenant, std::span<const BlockPath> paths, Visitor visit) {
  std::array<Shard*, kPathsAtOnce> shards{};
  for (size_t first = 0; first < paths.size(); first += kPathsAtOnce) {
    const std::span<const BlockPath> some = paths.subspan(first, std::min(kPathsAtOnce, paths.size() - first));
    for (size_t index = 0; index < some.size(); ++index) {
      shards[index] = &Of(tenant, some[index].placement_key);
      PrefetchToWrite(&shards[index]->mutex, 1);
      __builtin_prefetch(&shards[index]->trie);
    }
    const ReadLocks locks({shards.data(), some.size()});
    for (size_t index = 0; index < some.size(); ++index) shards[index]->trie.PrefetchTable(tenant, some[index]);
    for (size_t index = 0; index < some.size(); ++index) {
      if (const TrieNode* const node = shards[index]->trie.LikelyFirst(tenant, some[index]))
        PrefetchToWrite(static_cast<const Entry*>(node), sizeof(Entry) + 40);
    }
    for (size_t index = 0; index < some.size(); ++index) visit(first + index, *shards[index]);
  }
}

}  // namespace kvtrie
