#include "client/parallel/gpu_work.h"

namespace kvtrie {

void GpuWork::Mark(const Readiness::Layers& layers) {
  const MutexLock lock(mutex_);
  const Readiness::Layers fresh = layers & ~marked_;
  if (accelerator_.ok() && fresh.any()) marks_.push_back({fresh, accelerator().Mark(stream_)});
  marked_ |= layers;
}

Status GpuWork::Await(const Part& part, Deadline deadline) {
  Readiness::Layers wanted;
  for (uint32_t layer = part.layer_begin; layer < part.layer_end; ++layer) wanted.set(layer);
  MutexLock lock(mutex_);
  // The stream does its work in order, so the last mark stands for those before it.
  auto mark = marks_.end();
  while (mark != marks_.begin() && (std::prev(mark)->layers & wanted).none()) --mark;
  if (mark == marks_.begin()) return {};
  const Result<std::shared_ptr<const Fence>> fence = std::prev(mark)->fence;
  lock.unlock();
  return fence.ok() ? (*fence)->Wait(deadline) : fence.status();
}

}  // namespace kvtrie
