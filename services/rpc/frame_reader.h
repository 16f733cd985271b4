#pragma once

#include <deque>

#include "common/async/thread_pool.h"
#include "services/shard/cache_store.h"

namespace kvtrie {

// Gives one fetch its frames in order. Those on disk are read in batches, a few at once and while the one before is
// being sent, and the drives are told of the small frames that come after. One task uses it.
class FrameReader {
 public:
  struct Frame {
    Delivery delivery;
    Result<SharedBlob> bytes;  // After a failure, the rest of its segment is left out.
  };

  // All must outlive it, and the store the threads. With no `share`, every part is wanted.
  FrameReader(CacheStore& store, ThreadPool& disk_threads, const Caller& caller, std::vector<Part> share)
      : store_(&store), disk_threads_(&disk_threads), caller_(&caller), share_(std::move(share)) {}

  // Either is for a reader that has given all that it had.
  void AddSegments(std::vector<Delivery> segments);
  void AddFrames(std::span<const Delivery> frames);

  // Empty at the end.
  Task<std::optional<Frame>> Next();

  // It must end so, since a disk thread may be at work for it.
  Task<> Finish();

 private:
  struct Batch {
    std::vector<Delivery> wanted;
    std::vector<Frame> read;          // Of the first that are wanted.
    bool may_wait = false;            // For memory, with its first frame.
    std::atomic<bool> taken = false;  // By a thread, or else by the reader that no longer wants it.
    std::atomic<bool> done = false;
    Signal ended;
  };

  bool ListNextSegment();
  Delivery PopUpcoming();
  void FindUpcoming();
  void StartBatch();
  void Announce();
  Task<> TakeBatch();
  void PutBack(std::span<const Delivery> frames);
  void Read(Batch& batch) const;

  CacheStore* store_;
  ThreadPool* disk_threads_;
  const Caller* caller_;
  const std::vector<Part> share_;

  // A frame passes through these in turn.
  std::vector<Delivery> segments_;
  size_t listed_ = 0;
  std::deque<Delivery> upcoming_;
  uint64_t upcoming_bytes_ = 0;
  ptrdiff_t announced_ = 0;  // How many of those the drives know of.
  std::deque<std::shared_ptr<Batch>> batches_;
  std::deque<Frame> ready_;

  std::optional<Frame> unlisted_;  // The first segment that went before its frames could be listed.
  EntryId lost_ = kNoEntry;

  // Readers that each held some memory and waited for more could all be stuck. So one that has found none reads a
  // single batch at a time from then on, and only that waits.
  bool memory_is_short_ = false;
};

}  // namespace kvtrie
