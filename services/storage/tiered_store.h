#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <set>
#include <thread>

#include "common/base/mutex.h"
#include "services/metrics.h"
#include "services/storage/memory/memory_tier.h"
#include "services/storage/tier.h"

namespace kvtrie {

// Blobs in memory, with a persistent tier behind that gets them in the background, in order. It never
// drops a blob by itself: its user keeps within the limits. Any thread may call.
class TieredStore {
 public:
  static constexpr auto kUsualDeferral = std::chrono::seconds(10);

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

  // Keeps an entry's blobs and its record from the persistent tier for a while. That never sees them if they are erased
  // first. Call it before the first Put. The entry is admitted earlier once memory is short, by a Sync, and at the end.
  void Defer(EntryId entry, Clock::duration duration = kUsualDeferral);

  // Starts that while anew, unless the entry has been admitted.
  void Prolong(EntryId entry, Clock::duration duration);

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

  // Null unless it is in memory. It never waits.
  SharedBlob Find(BlobKey key);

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

  void Admit(DeferredEntries::iterator entry) KVTRIE_REQUIRES(mutex_);
  void AdmitAll() KVTRIE_REQUIRES(mutex_);
  void QueueRecord(BlobKey key, SharedBlob blob, bool last) KVTRIE_REQUIRES(mutex_);
  void Queue(Change change) KVTRIE_REQUIRES(mutex_);
  void WriteBehind();
  Status WriteUntilFlushed() KVTRIE_REQUIRES(mutex_);
  Status ApplyNext() KVTRIE_REQUIRES(mutex_);
  [[nodiscard]] bool SyncIsDue() const KVTRIE_REQUIRES(mutex_) { return wanted_ > flushed_ && wanted_ <= applied_; }
  void Report(const Status& status);

  NodeMetrics* metrics_;
  MemoryBudget budget_;
  BlobMemory blob_memory_{budget_};
  const std::unique_ptr<Tier> persistent_;

  Mutex mutex_;
  MemoryTier memory_ KVTRIE_GUARDED_BY(mutex_);
  std::deque<Change> changes_ KVTRIE_GUARDED_BY(mutex_);
  std::condition_variable_any changed_;
  std::map<BlobKey, QueuedRecord> records_ KVTRIE_GUARDED_BY(mutex_);
  DeferredEntries deferred_ KVTRIE_GUARDED_BY(mutex_);
  std::set<std::pair<Deadline, EntryId>> deferrals_
      KVTRIE_GUARDED_BY(mutex_);  // Some have been admitted, erased or prolonged since.
  uint64_t deferred_bytes_ KVTRIE_GUARDED_BY(mutex_) = 0;
  bool stopping_ KVTRIE_GUARDED_BY(mutex_) = false;

  // Changes are numbered from 1. These are the last of each kind.
  uint64_t queued_ = 0;
  uint64_t applied_ = 0;
  uint64_t flushed_ = 0;
  uint64_t wanted_ = 0;   // By a Sync.
  uint64_t doubted_ = 0;  // Flushed with, or after, one that met refusal_.
  Status refusal_;
  std::condition_variable_any synced_;

  bool failing_ = false;  // The writer's own.
  std::thread writer_;
};

}  // namespace kvtrie
