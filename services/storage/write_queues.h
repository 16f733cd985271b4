#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <thread>

#include "common/base/mutex.h"
#include "services/metrics.h"
#include "services/storage/tier.h"

namespace kvtrie {

// Carries changes to a tier in the background, with a thread for each of its queues, and flushes it each second. An
// entry's changes keep their order. Any thread may call.
class WriteQueues {
 public:
  // Where blobs wait. Both are called without any lock of this.
  struct Source {
    std::function<SharedBlob(BlobKey)> find;  // Null for one that has been erased meanwhile.
    // Even after a failure: a full disk must cost hits, not block every write.
    std::function<void(BlobKey, bool written)> release;
  };

  WriteQueues(Tier& tier, Source source, MemoryBudget& budget, NodeMetrics& metrics);
  WriteQueues(const WriteQueues&) = delete;
  WriteQueues& operator=(const WriteQueues&) = delete;

  // Finishes the changes that are queued.
  ~WriteQueues();

  void Write(BlobKey key);

  // It takes the place of an earlier value that is still queued. An entry has one key that is written so.
  void Replace(BlobKey key, SharedBlob record);
  void Erase(EntryId entry);

  // Waits until what was queued before the call would outlast a crash. It fails if the tier has just refused a change.
  Status Sync(Deadline deadline);

  // How long changes have waited without one being made.
  [[nodiscard]] Clock::duration stalled_for();

  // Whether more of them would delay the writes that come next.
  bool ErasuresPileUp();

 private:
  struct Change {
    enum class Kind : uint8_t { kWrite, kReplace, kErase };

    BlobKey key;
    Kind kind = Kind::kWrite;
  };

  struct QueuedRecord {
    uint64_t change = 0;  // Its number in its queue.
    SharedBlob blob;
  };

  struct Queue {
    std::deque<Change> changes;
    uint64_t queued = 0;  // Changes are numbered from 1. These are the last of each kind.
    uint64_t applied = 0;
    std::condition_variable_any filled;
    std::thread writer;
  };

  uint64_t Push(Change change) KVTRIE_REQUIRES(mutex_);
  SharedBlob TakeRecord(EntryId entry, uint64_t change) KVTRIE_REQUIRES(mutex_);  // Null unless that change writes it.
  void Drain(Queue& queue);
  void FlushEachSecond(const std::stop_token& stop);
  void Note(const Status& status) KVTRIE_REQUIRES(mutex_);

  Tier* const tier_;
  const Source source_;
  MemoryBudget* const budget_;
  NodeMetrics* const metrics_;

  Mutex mutex_;
  std::vector<Queue> queues_;  // What they hold is guarded too.
  std::map<EntryId, QueuedRecord> records_ KVTRIE_GUARDED_BY(mutex_);
  uint64_t waiting_ KVTRIE_GUARDED_BY(mutex_) = 0;
  uint64_t erasing_ KVTRIE_GUARDED_BY(mutex_) = 0;  // Of those.
  Clock::time_point moved_ KVTRIE_GUARDED_BY(mutex_);
  bool stopping_ KVTRIE_GUARDED_BY(mutex_) = false;
  int syncing_ KVTRIE_GUARDED_BY(mutex_) = 0;
  std::condition_variable_any applied_;

  uint64_t writes_ KVTRIE_GUARDED_BY(mutex_) = 0;  // That succeeded.
  uint64_t refusals_ KVTRIE_GUARDED_BY(mutex_) = 0;
  Status refusal_ KVTRIE_GUARDED_BY(mutex_);  // The latest.
  Deadline refusal_counts_until_ KVTRIE_GUARDED_BY(mutex_);
  bool failing_ KVTRIE_GUARDED_BY(mutex_) = false;
  std::jthread flusher_;
};

}  // namespace kvtrie
