#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "services/metrics.h"
#include "services/tiers/memory_tier.h"
#include "services/tiers/tier.h"

namespace kvtrie {

// Blobs in memory, with a lasting tier behind that gets every one of them in the background, in order. It never
// drops a blob by itself: its user keeps within the limits. Any thread may call.
class TieredStore {
 public:
  // `lasting` may be null.
  TieredStore(uint64_t memory_bytes, std::unique_ptr<Tier> lasting, NodeMetrics& metrics);
  TieredStore(const TieredStore&) = delete;
  TieredStore& operator=(const TieredStore&) = delete;

  // Finishes the writes that are queued. No blob may outlive it.
  ~TieredStore();

  [[nodiscard]] MemoryBudget& budget() { return budget_; }
  [[nodiscard]] const Tier* lasting() const { return lasting_.get(); }

  // Fails for a blob that is larger than all of memory.
  [[nodiscard]] Status CouldAllocate(uint64_t size) const;

  // Room for a new blob. While memory is full of blobs that are unwritten or being read, it waits.
  Result<std::shared_ptr<Blob>> Allocate(uint64_t size, Deadline deadline);

  void Put(BlobKey key, SharedBlob blob);
  void Erase(BlobKey key);

  // kExhausted means that memory was short, and says nothing about the blob.
  Result<SharedBlob> Get(BlobKey key, uint64_t size, Deadline deadline);

 private:
  struct Change {
    BlobKey key;
    bool erase = false;
  };

  void Queue(Change change);
  void WriteBehind();
  void Apply(Change change, std::unique_lock<std::mutex>& lock);
  void Report(const Status& status);

  NodeMetrics* metrics_;
  MemoryBudget budget_;
  const std::unique_ptr<Tier> lasting_;

  std::mutex mutex_;  // Guards the rest.
  MemoryTier memory_;
  std::deque<Change> changes_;
  std::condition_variable changed_;
  bool stopping_ = false;

  bool failing_ = false;  // The writer's own.
  std::thread writer_;
};

}  // namespace kvtrie
