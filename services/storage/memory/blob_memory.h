#pragma once

#include <mutex>
#include <span>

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
  void ReleaseExcess();
  void Release(Stretch stretch);

  MemoryBudget* budget_;
  const uint64_t page_;
  uint64_t slack_;
  std::span<uint8_t> mapping_;

  std::mutex mutex_;  // Guards the rest.
  FreeList resident_;
  FreeList absent_;
  uint64_t live_ = 0;      // Bytes of the mapping that blobs have.
  uint64_t frontier_ = 0;  // No blob has ever lain past it.
  uint64_t small_pages_end_ = 0;
  uint64_t heap_peak_ = 0;  // The most of the budget that was on the heap since that was trimmed.
};

}  // namespace kvtrie
