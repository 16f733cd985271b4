#pragma once

#include <array>

#include "common/base/mutex.h"
#include "common/buffer/shared_bytes.h"
#include "kernels/cuda/runtime/memory.h"

namespace kvtrie::cuda {

// Pinned memory in which payloads wait for a lane. It is dealt out in blocks, each of which comes back with its last
// payload. Any thread may call, and it must outlive the payloads.
class PinnedPool {
 public:
  static Result<std::unique_ptr<PinnedPool>> Make(size_t bytes);

  // Empty if there is no room.
  SharedBytes Copy(ByteSpan payload);

  [[nodiscard]] bool Holds(ByteSpan payload) const;

 private:
  static constexpr size_t kBlocks = 32;

  explicit PinnedPool(Memory memory);

  const Memory memory_;
  const size_t block_bytes_;

  Mutex mutex_;
  std::array<size_t, kBlocks> payloads_ KVTRIE_GUARDED_BY(mutex_){};  // How many each block holds.
  size_t block_ KVTRIE_GUARDED_BY(mutex_) = 0;                        // The one that is being filled.
  size_t filled_ KVTRIE_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvtrie::cuda
