#include "services/storage/memory/heap_trimmer.h"

#include <malloc.h>

#include <algorithm>
#include <fstream>

namespace kvtrie {
namespace {

// Zero if that cannot be read.
uint64_t PrivatePages() {
  uint64_t mapped = 0;
  uint64_t resident = 0;
  uint64_t shared = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident >> shared;
  return resident - shared;
}

}  // namespace

void HeapTrimmer::TrimIfGrown() {
  const uint64_t pages = PrivatePages();
  least_pages_ = std::min(least_pages_, pages);
  if (pages <= least_pages_ + least_pages_ / 32) return;
#ifdef __GLIBC__
  malloc_trim(0);
#endif
  least_pages_ = PrivatePages();
}

}  // namespace kvtrie
