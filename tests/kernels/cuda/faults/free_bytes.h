#pragma once

#include <cuda_runtime.h>

namespace kvtrie::test {

inline size_t FreeBytes() {
  size_t free = 0;
  size_t total = 0;
  cudaMemGetInfo(&free, &total);
  return free;
}

}  // namespace kvtrie::test
