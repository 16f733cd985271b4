#include "kernels/cuda/runtime/frame_pool.h"

#include <functional>

#include "kernels/cuda/launch/arena.h"
#include "kernels/cuda/runtime/context.h"

namespace kvtrie::cuda {
namespace {

constexpr size_t kMostPieces = 4096;  // Take walks over them.
constexpr size_t kLargestPieceShare = 8;

}  // namespace

Result<std::shared_ptr<FramePool>> FramePool::Pin(int ordinal, size_t bytes) {
  Result<Memory> memory = AllocatePinned(bytes);
  KVTRIE_RETURN_IF_ERROR(memory.status());
  return std::make_shared<FramePool>(ordinal, *std::move(memory));
}

FramePool::FramePool(int ordinal, Memory memory)
    : ordinal_(ordinal),
      memory_(std::move(memory)),
      unit_(RoundUp(memory_.bytes.size() / kMostPieces + 1, Arena::kAlignment)) {}

FramePool::~FramePool() {
  const DeviceScope scope(ordinal_);
  memory_ = {};
}

// The lowest gap that fits, which is the likeliest to be in the CPU's cache.
WritableBytes FramePool::Take(size_t bytes) {
  if (bytes == 0 || bytes > memory_.bytes.size() / kLargestPieceShare) return {};
  const size_t room = RoundUp(bytes, unit_);
  size_t begin = 0;
  MutexLock lock(mutex_);
  auto next = pieces_.begin();
  while (next != pieces_.end() && next->first < begin + room) begin = next++->second;
  if (begin + room > memory_.bytes.size()) return {};
  pieces_.emplace_hint(next, begin, begin + room);
  lock.unlock();
  const auto release = [self = shared_from_this(), begin](const uint8_t* /*piece*/) {
    const MutexLock relock(self->mutex_);
    self->pieces_.erase(begin);
  };
  return {memory_.bytes.subspan(begin, bytes), std::shared_ptr<const uint8_t>(&memory_.bytes[begin], release)};
}

bool FramePool::Holds(ByteSpan bytes) const {
  const ByteSpan all = memory_.bytes;
  return !std::less()(bytes.data(), all.data()) && std::less()(bytes.data(), all.data() + all.size());
}

}  // namespace kvtrie::cuda
