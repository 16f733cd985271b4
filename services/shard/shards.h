// The tries of all placement ranges, spread over many locks.
#pragma once

#include <absl/functional/function_ref.h>

#include <span>
#include <vector>

#include "common/base/shared_mutex.h"
#include "services/shard/entry.h"

namespace kvtrie {

struct PendingWrite;
using SharedPendingWrite = std::shared_ptr<PendingWrite>;

// It changes only under both its own lock and the store's, so either is enough to read it.
struct alignas(64) Shard {
  SharedMutex mutex;
  alignas(64) PrefixTrie trie;
  std::vector<SharedPendingWrite> hand_offs;  // That are arriving.
};

class Shards {
 public:
  // There are so many that no table holds more than a few thousand, which bounds the time that its growth takes.
  explicit Shards(uint64_t most_entries);

  [[nodiscard]] Shard& Of(TenantNumber tenant, const Link& placement_key);

  // Visits each path in turn, while its shard is locked for reading. Any thread may call.
  using Visitor = absl::FunctionRef<void(size_t path, const Shard&)>;
  void Read(TenantNumber tenant, std::span<const BlockPath> paths, Visitor visit);

 private:
  std::vector<Shard> shards_;
};

}  // namespace kvtrie
