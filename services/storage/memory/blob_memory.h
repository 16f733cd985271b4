#pragma once

#include <span>

#include "common/base/mutex.h"
#include "services/storage/memory/free_list.h"
#include "services/storage/memory/memory_budget.h"

namespace kvtrie {

// Where the bytes of blobs lie. Large blobs share one mapping, which fills with huge pages and is then reused without
// faults. Small ones lie on the heap, as the index does. What is free in either stays resident only while all of it
// together is at most a sixteenth past the budget. Any thread may call.
class BlobMemory {
 public:
  explicit BlobMemory(MemoryBudget& budget);
  BlobMemory(const BlobMemory&) = delete;
  BlobMemory& operator=(const BlobMemory&) = delete;
  ~BlobMemory();

  // The caller has taken the size from the budget, and gives it back after Free. The bytes are not initialised.
  std::span<uint8_t> Allocate(size_t size);
  void Free(std::span<uint8_t> bytes);

  [[nodiscard]] MemoryBudget& budget() { return *budget_; }

 private:
  void ReleaseExcess() KVTRIE_REQUIRES(mutex_);
  void Release(Stretch stretch) KVTRIE_REQUIRES(mutex_);

  MemoryBudget* budget_;
  const uint64_t page_;
  uint64_t slack_;
  std::span<uint8_t> mapping_;

  Mutex mutex_;
  FreeList resident_ KVTRIE_GUARDED_BY(mutex_);
  FreeList absent_ KVTRIE_GUARDED_BY(mutex_);
  uint64_t live_ KVTRIE_GUARDED_BY(mutex_) = 0;      // Bytes of the mapping that blobs have.
  uint64_t frontier_ KVTRIE_GUARDED_BY(mutex_) = 0;  // No blob has ever lain past it.
  uint64_t small_pages_end_ KVTRIE_GUARDED_BY(mutex_) = 0;
  uint64_t heap_peak_ KVTRIE_GUARDED_BY(mutex_) =
      0;  // The most of the budget that was on the heap since that was trimmed.
};

}  // namespace kvtrie
