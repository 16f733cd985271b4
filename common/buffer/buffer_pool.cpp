#include "common/buffer/buffer_pool.h"

#include <algorithm>
#include <deque>
#include <ranges>

#include "common/base/copy.h"
#include "common/base/limits.h"
#include "common/base/mutex.h"

namespace kvtrie {
namespace {

constexpr size_t kEnvelopeBytes = 1024;
constexpr size_t kSmallestPooled = size_t{32} * 1024;  // malloc does as well below it.
constexpr size_t kMostIdleBytes = 32 * kMiB;

class BufferPool {
 public:
  // Event loops may use it after main has returned.
  static BufferPool& OfProcess() {
    static auto* const pool = new BufferPool;
    return *pool;
  }

  // The latest that fits and wastes no more than half.
  Bytes Take(size_t capacity) {
    if (capacity >= kSmallestPooled) {
      const MutexLock lock(mutex_);
      const auto found = std::ranges::find_if(std::views::reverse(idle_), [capacity](const Bytes& one) {
        return one.capacity() >= capacity && one.capacity() / 2 <= capacity;
      });
      if (found != idle_.rend()) {
        Bytes buffer = std::move(*found);
        idle_.erase(std::next(found).base());
        idle_bytes_ -= buffer.capacity();
        return buffer;
      }
    }
    Bytes buffer;
    buffer.reserve(capacity < kSmallestPooled ? capacity : RoundUp(capacity, std::bit_floor(capacity) / 16));
    return buffer;
  }

  void Give(Bytes buffer) {
    if (buffer.capacity() < kSmallestPooled || buffer.capacity() > kMostIdleBytes / 2) return;
    const MutexLock lock(mutex_);
    idle_bytes_ += idle_.emplace_back(std::move(buffer)).capacity();
    for (; idle_bytes_ > kMostIdleBytes; idle_.pop_front()) idle_bytes_ -= idle_.front().capacity();
  }

 private:
  Mutex mutex_;
  std::deque<Bytes> idle_ KVTRIE_GUARDED_BY(mutex_);  // The latest last.
  size_t idle_bytes_ KVTRIE_GUARDED_BY(mutex_) = 0;
};

WritableBytes Pooled(Bytes buffer) {
  const std::shared_ptr<Bytes> owner(new Bytes(std::move(buffer)), [](Bytes* released) {
    const std::unique_ptr<Bytes> own(released);
    BufferPool::OfProcess().Give(std::move(*own));
  });
  return {*owner, owner};
}

WritableBytes RoomIn(FrameMemory* memory, size_t size) {
  return memory == nullptr ? WritableBytes() : memory->Take(size);
}

}  // namespace

Bytes TakeBuffer(size_t capacity) {
  Bytes buffer = BufferPool::OfProcess().Take(capacity + kEnvelopeBytes);
  buffer.clear();
  return buffer;
}

// A buffer keeps its size in the pool, so only what it has never held is zeroed.
Bytes TakeFilledBuffer(size_t size) {
  Bytes buffer = BufferPool::OfProcess().Take(size);
  buffer.resize(size);
  return buffer;
}

WritableBytes TakeFilledBuffer(size_t size, FrameMemory* memory) {
  if (WritableBytes room = RoomIn(memory, size); room.owner) return room;
  return Pooled(TakeFilledBuffer(size));
}

SharedBytes ShareBuffer(Bytes buffer) { return Pooled(std::move(buffer)).Share(); }

void SharedBytes::Keep(FrameMemory* memory) {
  if (memory != nullptr && memory->Holds(span)) return;
  if (WritableBytes room = RoomIn(memory, span.size()); room.owner) {
    CopyPastCache(span, room.span.data());
    *this = std::move(room).Share();
    return;
  }
  if (owner && !borrowed) return;
  Bytes copy = TakeBuffer(span.size());
  AppendBytes(copy, span);
  *this = ShareBuffer(std::move(copy));
}

}  // namespace kvtrie
