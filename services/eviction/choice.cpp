#include "services/eviction/choice.h"

#include <algorithm>

#include "common/base/limits.h"
#include "services/eviction/lru.h"
#include "services/eviction/reuse_policy.h"

namespace kvtrie {

uint64_t LearningBytes(PolicyChoice choice, uint64_t memory_bytes) {
  return choice == PolicyChoice::kLru ? 0 : std::min(memory_bytes / 32, kGiB);
}

std::unique_ptr<EvictionPolicy> MakePolicy(PolicyChoice choice, uint64_t learning_bytes, EvictableFinder find) {
  if (choice == PolicyChoice::kLru) return std::make_unique<LruPolicy>(std::move(find));
  return std::make_unique<ReusePolicy>(learning_bytes, std::move(find));
}

}  // namespace kvtrie
