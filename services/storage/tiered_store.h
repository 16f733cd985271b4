#pragma once

#include <map>
#include <memory>
#include <set>

#include "common/base/mutex.h"
#include "services/metrics.h"
#include "services/storage/memory/memory_tier.h"
#include "services/storage/write_queues.h"

namespace kvtrie {

// Blobs in memory, with a persistent tier behind that gets them in the background. It never drops
// a blob by itself: its user keeps within the limits. Any thread may call.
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
  [[nodiscard]] Tier* persistent() const { return persistent_.get(); }

  // Fails for a blob that is larger than all of memory.
  [[nodiscard]] Status CouldAllocate(uint64_t size, uint64_t index_bytes = 0) const;

  // Whether one more blob may wait for the persistent tier. Of the memory that the index leaves, unwritten blobs take
  // up to half, and with those of hand-offs three quarters. The rest is for reads.
  bool MayQueue(uint64_t size, bool hand_off, uint64_t index_bytes);

  // As in WriteQueues.
  [[nodiscard]] Clock::duration stalled_for() { return queues_ ? queues_->stalled_for() : Clock::duration(); }
  [[nodiscard]] bool ErasuresPileUp() { return queues_ && queues_->ErasuresPileUp(); }

  // Room for a new blob. While memory is full of blobs that are unwritten or being read, it waits. While an
  // urgent caller waits, what comes free goes to no other kind.
  Result<std::shared_ptr<Blob>> Allocate(uint64_t size, Deadline deadline, bool urgent = false);

  // A record that is put so leaves memory as soon as the persistent tier has it.
  void Put(BlobKey key, SharedBlob blob);
  void Erase(EntryId entry);

  // Keeps an entry's blobs and its record from the persistent tier for a while. That never sees them if they are erased
  // first. Call it before the first Put. The entry is admitted earlier once memory is short, by a Sync, and at the end.
  void Defer(EntryId entry, Clock::duration duration = kUsualDeferral);

  // Starts that while anew, unless the entry has been admitted.
  void Prolong(EntryId entry, Clock::duration duration);

  // Does nothing for an entry that is not held back.
  void Admit(EntryId entry);

  // Admits what has been held back for long, which bounds what a crash loses.
  void AdmitOverdue();

  // For a record. It never waits, and may overdraw the budget.
  SharedBlob Copy(ByteSpan bytes);

  // Queues a record that changes for the persistent tier alone, if there is one. An entry has one such key.
  void Replace(BlobKey key, ByteSpan bytes);

  // Waits until what was queued before the call would outlast a crash. It fails if the persistent tier refused a
  // change.
  Status Sync(Deadline deadline);

  // Null unless it is in memory. It never waits.
  SharedBlob Find(BlobKey key);
  bool InMemory(BlobKey key);  // It counts as no read.

  // kExhausted means that memory was short, and says nothing about the blob.
  Result<SharedBlob> Get(BlobKey key, uint64_t size, Deadline deadline, Verify verify = Verify::kHere);

  // An entry's record that was Put. It counts as no read.
  Result<Bytes> GetRecord(EntryId entry, uint64_t size);

 private:
  struct Deferred {
    Deadline due;
    std::vector<uint32_t> blobs;
    uint64_t bytes = 0;
    std::pair<BlobKey, SharedBlob> replaced;
  };

  using DeferredEntries = std::map<EntryId, Deferred>;  // The oldest first.

  void Admit(DeferredEntries::iterator entry) KVTRIE_REQUIRES(mutex_);
  void AdmitAll() KVTRIE_REQUIRES(mutex_);
  void ShowUnwritten() KVTRIE_REQUIRES(mutex_);

  NodeMetrics* metrics_;
  MemoryBudget budget_;
  BlobMemory blob_memory_{budget_};
  const std::unique_ptr<Tier> persistent_;

  Mutex mutex_;
  MemoryTier memory_ KVTRIE_GUARDED_BY(mutex_);
  DeferredEntries deferred_ KVTRIE_GUARDED_BY(mutex_);
  std::set<std::pair<Deadline, EntryId>> deferrals_
      KVTRIE_GUARDED_BY(mutex_);  // Some have been admitted, erased or prolonged since.
  uint64_t deferred_bytes_ KVTRIE_GUARDED_BY(mutex_) = 0;
  std::unique_ptr<WriteQueues> queues_;  // With a persistent tier. Their lock is taken after this one.
};

}  // namespace kvtrie
