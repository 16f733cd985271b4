#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "services/metrics.h"
#include "services/storage/memory/memory_tier.h"
#include "services/storage/tier.h"

namespace kvtrie {

// Blobs in memory, with a persistent tier behind that gets them in the background, in order. It never
// drops a blob by itself: its user keeps within the limits. Any thread may call.
class TieredStore {
 public:
  // `persistent` may be null.
  TieredStore(uint64_t memory_bytes, std::unique_ptr<Tier> persistent, NodeMetrics& metrics);
  TieredStore(const TieredStore&) = delete;
  TieredStore& operator=(const TieredStore&) = delete;

  // Finishes the writes that are queued. No blob may outlive it.
  ~TieredStore();

  [[nodiscard]] MemoryBudget& budget() { return budget_; }
  [[nodiscard]] const Tier* persistent() const { return persistent_.get(); }

  // Fails for a blob that is larger than all of memory.
  [[nodiscard]] Status CouldAllocate(uint64_t size, uint64_t index_bytes = 0) const;

  // Room for a new blob. While memory is full of blobs that are unwritten or being read, it waits. While an
  // urgent caller waits, what comes free goes to no other kind.
  Result<std::shared_ptr<Blob>> Allocate(uint64_t size, Deadline deadline, bool urgent = false);

  void Put(BlobKey key, SharedBlob blob);
  void Erase(BlobKey key);

  // Keeps an entry's blobs and its record from the persistent tier, which never sees them if they are erased first.
  // Call it before the first Put. The entry is admitted once memory is short, by a Sync, and at the end.
  void Defer(EntryId entry);

  // Does nothing for an entry that is not held back.
  void Admit(EntryId entry);

  // Admits what has been held back for long, which bounds what a crash loses.
  void AdmitOverdue();

  // Queues bytes for the persistent tier alone, if there is one. It never waits, and may overdraw the budget. They
  // replace the key's earlier value, and take its place in the queue if that is still there, unless they must come
  // `last`.
  void PutRecord(BlobKey key, ByteSpan bytes, bool last = false);

  // Waits until what was queued before the call would outlast a crash. It fails if the persistent tier refused a
  // change.
  Status Sync(Deadline deadline);

  // kExhausted means that memory was short, and says nothing about the blob.
  Result<SharedBlob> Get(BlobKey key, uint64_t size, Deadline deadline, Verify verify = Verify::kHere);

 private:
  struct Change {
    BlobKey key;
    bool erase = false;
  };

  struct QueuedRecord {
    uint64_t change = 0;  // Its number.
    SharedBlob blob;
  };

  struct Deferred {
    Deadline due;
    std::map<uint32_t, uint64_t> blobs;  // Their sizes, by index.
    SharedBlob record;
  };

  using DeferredEntries = std::map<EntryId, Deferred>;  // The oldest first.

  void Admit(DeferredEntries::iterator entry);
  void AdmitAll();
  void QueueRecord(BlobKey key, SharedBlob blob, bool last);
  void Queue(Change change);
  void WriteBehind();
  Status WriteUntilFlushed(std::unique_lock<std::mutex>& lock);
  Status ApplyNext(std::unique_lock<std::mutex>& lock);
  [[nodiscard]] bool SyncIsDue() const { return wanted_ > flushed_ && wanted_ <= applied_; }
  void Report(const Status& status);

  NodeMetrics* metrics_;
  MemoryBudget budget_;
  BlobMemory blob_memory_{budget_};
  const std::unique_ptr<Tier> persistent_;

  std::mutex mutex_;  // Guards the rest.
  MemoryTier memory_;
  std::deque<Change> changes_;
  std::condition_variable changed_;
  std::map<BlobKey, QueuedRecord> records_;
  DeferredEntries deferred_;
  uint64_t deferred_bytes_ = 0;
  bool stopping_ = false;

  // Changes are numbered from 1. These are the last of each kind.
  uint64_t queued_ = 0;
  uint64_t applied_ = 0;
  uint64_t flushed_ = 0;
  uint64_t wanted_ = 0;   // By a Sync.
  uint64_t doubted_ = 0;  // Flushed with, or after, one that met refusal_.
  Status refusal_;
  std::condition_variable synced_;

  bool failing_ = false;  // The writer's own.
  std::thread writer_;
};

}  // namespace kvtrie
