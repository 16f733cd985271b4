#pragma once

#include <map>

#include "common/base/mutex.h"
#include "common/buffer/shared_bytes.h"
#include "kernels/cuda/runtime/memory.h"

namespace kvtrie::cuda {

// Deals out pinned or device memory for frames. Any thread may call. It must be owned by a shared_ptr, and each piece
// keeps it alive.
class FramePool : public std::enable_shared_from_this<FramePool> {
 public:
  // The GPU must be current.
  static Result<std::shared_ptr<FramePool>> Pin(int ordinal, size_t bytes);

  FramePool(int ordinal, Memory memory);
  FramePool(const FramePool&) = delete;
  FramePool& operator=(const FramePool&) = delete;
  ~FramePool();

  // It has no owner if there is no room. No piece has more than an eighth of the pool.
  WritableBytes Take(size_t bytes);

  [[nodiscard]] bool Holds(ByteSpan bytes) const;

 private:
  const int ordinal_;
  Memory memory_;
  const size_t unit_;

  Mutex mutex_;
  std::map<size_t, size_t> pieces_ KVTRIE_GUARDED_BY(mutex_);  // Where each begins and ends.
};

}  // namespace kvtrie::cuda
