#pragma once

#include <cstdint>

namespace kvtrie {

// Gives free pages of the heap back to the kernel. Otherwise the node would keep the most that any burst of calls,
// connections or compactions has ever taken.
class HeapTrimmer {
 public:
  // A trim holds up every allocation, so it takes one only once the process has grown by a thirty-second.
  void TrimIfGrown();

 private:
  uint64_t least_pages_ = 0;  // Since the last trim.
};

}  // namespace kvtrie
