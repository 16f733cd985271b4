#include "kernels/cuda/runtime/aborts.h"

#include <vector>

#include "common/base/mutex.h"

namespace kvtrie::cuda {
namespace {

// All aborts that are under way own one list together.
using Kept = std::vector<std::shared_ptr<void>>;

struct Aborts {
  Mutex mutex;
  std::weak_ptr<Kept> kept KVTRIE_GUARDED_BY(mutex);
};

Aborts& TheAborts() {
  static auto* const kAborts = new Aborts;  // An abort's thread may outlive main.
  return *kAborts;
}

}  // namespace

std::shared_ptr<void> BeginAbort() {
  Aborts& aborts = TheAborts();
  const MutexLock lock(aborts.mutex);
  std::shared_ptr<Kept> kept = aborts.kept.lock();
  if (!kept) aborts.kept = kept = std::make_shared<Kept>();
  return kept;
}

void ReleaseAfterAborts(std::shared_ptr<void> resource) {
  Aborts& aborts = TheAborts();
  std::shared_ptr<Kept> kept;  // It may be the last owner, so it ends after the lock.
  const MutexLock lock(aborts.mutex);
  kept = aborts.kept.lock();
  if (kept) kept->push_back(std::move(resource));
}

}  // namespace kvtrie::cuda
