#include "kernels/cuda/runtime/pinned_pool.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "common/base/copy.h"

namespace kvtrie::cuda {
namespace {

// Threads that fill neighbouring payloads then share no line.
constexpr size_t kCacheLine = 64;

}  // namespace

Result<std::unique_ptr<PinnedPool>> PinnedPool::Make(size_t bytes) {
  Result<Memory> memory = AllocatePinned(RoundUp(bytes, kBlocks * kCacheLine));
  KVTRIE_RETURN_IF_ERROR(memory.status());
  return std::unique_ptr<PinnedPool>(new PinnedPool(*std::move(memory)));
}

PinnedPool::PinnedPool(Memory memory) : memory_(std::move(memory)), block_bytes_(memory_.bytes.size() / kBlocks) {}

SharedBytes PinnedPool::Copy(ByteSpan payload) {
  const size_t room = RoundUp(payload.size(), kCacheLine);
  if (room == 0 || room > block_bytes_) return {};
  MutexLock lock(mutex_);
  if (filled_ + room > block_bytes_) {
    const auto vacant = static_cast<size_t>(std::ranges::find(payloads_, 0U) - payloads_.begin());
    if (vacant == kBlocks) return {};
    block_ = vacant;
    filled_ = 0;
  }
  uint8_t* const copy = &memory_.bytes[block_ * block_bytes_ + std::exchange(filled_, filled_ + room)];
  const auto release = [this, block = block_](const uint8_t* /*copy*/) {
    const MutexLock relock(mutex_);
    --payloads_.at(block);
  };
  ++payloads_.at(block_);
  lock.unlock();
  CopyPastCache(payload, copy);
  return {{copy, payload.size()}, std::shared_ptr<const uint8_t>(copy, release)};
}

bool PinnedPool::Holds(ByteSpan payload) const {
  const ByteSpan all = memory_.bytes;
  return !std::less()(payload.data(), all.data()) && std::less()(payload.data(), all.data() + all.size());
}

}  // namespace kvtrie::cuda
