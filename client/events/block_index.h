#pragma once

#include <absl/container/flat_hash_map.h>

#include <deque>
#include <span>
#include <utility>
#include <vector>

#include "common/base/deadline.h"

namespace kvtrie {

// The block hashes that any node holds, each with the number of its copies. Its owner serialises the calls.
class BlockIndex {
 public:
  using Hashes = std::vector<uint64_t>;

  // No hash is in both.
  struct Changes {
    Hashes stored;
    Hashes removed;
  };

  // A block that moves may be seen to leave one node before it is seen on the next.
  static constexpr auto kRemovalDelay = std::chrono::milliseconds(500);

  void AddCopies(std::span<const uint64_t> hashes) {
    for (const uint64_t hash : hashes) {
      if (++copies_[hash] == 1) stored_.push_back(hash);
    }
  }

  void RemoveCopies(Hashes hashes, Clock::time_point now) {
    if (!hashes.empty()) leaving_.emplace_back(now + kRemovalDelay, std::move(hashes));
  }

  // Since the last call. Many removals take several.
  Changes TakeChanges(Clock::time_point now) {
    constexpr size_t kRemovedAtOnce = 1 << 20;
    Changes changes = {.stored = std::exchange(stored_, {})};
    for (size_t count = 0; count < kRemovedAtOnce && !leaving_.empty() && leaving_.front().first <= now; ++count) {
      Hashes& hashes = leaving_.front().second;
      if (const auto found = copies_.find(hashes.back()); --found->second == 0) {
        changes.removed.push_back(found->first);
        copies_.erase(found);
      }
      hashes.pop_back();
      if (hashes.empty()) leaving_.pop_front();
    }
    return changes;
  }

  [[nodiscard]] size_t size() const { return copies_.size(); }

  // Right after TakeChanges, it is what all changes add up to.
  [[nodiscard]] Hashes Snapshot() const {
    Hashes hashes;
    hashes.reserve(size());
    for (const auto& [hash, copies] : copies_) hashes.push_back(hash);
    return hashes;
  }

 private:
  absl::flat_hash_map<uint64_t, uint32_t> copies_;
  Hashes stored_;
  std::deque<std::pair<Clock::time_point, Hashes>> leaving_;
};

}  // namespace kvtrie
