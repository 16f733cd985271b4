#pragma once

#include <unordered_set>
#include <vector>

#include "common/base/mutex.h"
#include "common/keys/key_chain.h"

namespace kvtrie {

// The splits that a client has met, so that it can ask for the placement ranges behind them in the first round trip. It
// decides nothing: a placement range counts only if a node reports its split. Any thread may call.
class SplitCache {
 public:
  void Add(const KeyChain& keys, uint32_t position) {
    const MutexLock lock(mutex_);
    if (splits_.size() == kMaxSplits) {
      blocks_.clear();
      splits_.clear();
    }
    blocks_.insert(keys.At(position / kBlockTokens * kBlockTokens + kLinkTokens));
    splits_.insert(keys.At(position));
  }

  std::vector<uint32_t> Inside(const KeyChain& keys, TokenRange block) {
    std::vector<uint32_t> positions;
    if (block.size() <= kLinkTokens) return positions;
    const MutexLock lock(mutex_);
    if (!blocks_.contains(keys.At(block.begin + kLinkTokens))) return positions;
    for (uint32_t position = block.begin + kLinkTokens; position < block.end; position += kLinkTokens) {
      if (splits_.contains(keys.At(position))) positions.push_back(position);
    }
    return positions;
  }

 private:
  static constexpr size_t kMaxSplits = 1 << 16;

  Mutex mutex_;
  std::unordered_set<Link, LinkHash> blocks_ KVTRIE_GUARDED_BY(mutex_);  // By their first links.
  std::unordered_set<Link, LinkHash> splits_ KVTRIE_GUARDED_BY(mutex_);
};

}  // namespace kvtrie
