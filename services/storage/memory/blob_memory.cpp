#include "services/storage/memory/blob_memory.h"

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <functional>

#include "common/base/bytes.h"

namespace kvtrie {
namespace {

// A hole keeps the pages that it shares with its neighbours, so smaller blobs would waste too much.
constexpr uint64_t kMinMappedPages = 4;

// Addresses cost nothing, and with this many a blob finds a hole. If not, it goes to the heap.
constexpr uint64_t kAddressesPerByte = 4;

constexpr uint64_t kCacheLine = 64;

}  // namespace

// Reading the data folder may leave any amount of the heap behind, so its peak starts at the limit.
BlobMemory::BlobMemory(MemoryBudget& budget)
    : budget_(&budget),
      page_(static_cast<uint64_t>(sysconf(_SC_PAGESIZE))),
      slack_(budget.limit() / 16),
      heap_peak_(budget.limit()) {
  const uint64_t size = RoundUp(budget.limit() * kAddressesPerByte, page_);
  void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return;
  mapping_ = {static_cast<uint8_t*>(mapped), size};
  absent_.Add({0, size});
  // A huge page is what one page of table entries maps. The last one is partly unused, which a small budget would feel.
  const uint64_t huge_page = page_ * (page_ / sizeof(uint64_t));
  const bool huge = 2 * huge_page <= slack_;
  madvise(mapped, size, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  if (huge) slack_ -= huge_page;
}

BlobMemory::~BlobMemory() { munmap(mapping_.data(), mapping_.size()); }

std::span<uint8_t> BlobMemory::Allocate(size_t size) {
  std::optional<Stretch> place;
  {
    const MutexLock lock(mutex_);
    if (size >= kMinMappedPages * page_) {
      const uint64_t padded = RoundUp(size, kCacheLine);
      place = resident_.Take(padded, padded);
      if (!place) place = absent_.Take(padded, padded);
    }
    if (place) {
      live_ += place->size();
      frontier_ = std::max(frontier_, place->end);
    }
    ReleaseExcess();
  }
  return place ? mapping_.subspan(place->begin, size) : std::span(new uint8_t[size], size);
}

void BlobMemory::Free(std::span<uint8_t> bytes) {
  if (std::less()(bytes.data(), mapping_.data()) || !std::less()(bytes.data(), mapping_.data() + mapping_.size())) {
    delete[] bytes.data();
    return;
  }
  const auto begin = static_cast<uint64_t>(bytes.data() - mapping_.data());
  const Stretch place = {begin, begin + RoundUp(bytes.size(), kCacheLine)};
  const MutexLock lock(mutex_);
  live_ -= place.size();
  resident_.Add(place);
}

void BlobMemory::ReleaseExcess() {
  const uint64_t heap = std::max(budget_->used(), live_) - live_;
  heap_peak_ = std::max(heap_peak_, heap);
  // A hole shares a page with its neighbours, on average.
  const auto too_much = [&]() KVTRIE_REQUIRES(mutex_) {
    return live_ + resident_.bytes() + absent_.ranges() * page_ + heap_peak_ > budget_->limit() + slack_;
  };
  if (too_much() && heap_peak_ - heap > slack_ / 16) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
    heap_peak_ = heap;
  }
  // Small holes go first, since they are the least likely to fit a blob. No smaller rest may stay: between two released
  // ranges, nothing would ever take it or join it.
  const uint64_t least = kMinMappedPages * page_;
  while (too_much()) {
    const std::optional<Stretch> hole = resident_.Take(least, std::max(least, RoundUp(slack_ / 16, page_)), least);
    if (!hole) break;
    Release(*hole);
  }
}

void BlobMemory::Release(Stretch stretch) {
  if (small_pages_end_ < stretch.end) {
    // Otherwise the kernel would fill the holes again, to make huge pages. Those that exist stay.
    small_pages_end_ = RoundUp(frontier_, page_);
    madvise(mapping_.data(), small_pages_end_, MADV_NOHUGEPAGE);
  }
  const Stretch hole = absent_.Add(stretch);
  const uint64_t begin = std::max(RoundUp(hole.begin, page_), stretch.begin / page_ * page_);
  const uint64_t end = std::min(hole.end / page_ * page_, RoundUp(stretch.end, page_));
  if (begin < end) madvise(&mapping_[begin], end - begin, MADV_DONTNEED);
}

}  // namespace kvtrie
