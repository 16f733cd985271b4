// A client's GPU, and its place among the ranks.
#pragma once

#include <memory>

#include "client/core/rank_shard.h"
#include "common/base/mutex.h"
#include "kernels/parallel/collective_scheduler.h"

namespace kvtrie {

// Loads libkvtrie_cuda.so, once.
Result<const GpuLibrary*> LoadGpuLibrary();
Result<const GpuLibrary*> LoadGpuLibraryWithNccl();

// Nothing of CUDA is touched until a GPU is first asked for. Any thread may call.
class Device {
 public:
  // The ordinal is set by Open.
  explicit Device(AcceleratorOptions options) : options_(std::move(options)) {}

  // A client has one GPU: the first that it is asked for.
  Result<Accelerator*> Open(int ordinal);

  // As in Accelerator. It can succeed once.
  Status Join(int ordinal, std::shared_ptr<Collective> collective, Deadline deadline, Clock::duration timeout);

  // As in Client.
  Status Step(void* stream);

  // Null without a team.
  [[nodiscard]] CollectiveScheduler* scheduler();

 private:
  Mutex mutex_;
  AcceleratorOptions options_ KVTRIE_GUARDED_BY(mutex_);
  std::unique_ptr<Accelerator> accelerator_ KVTRIE_GUARDED_BY(mutex_);
  std::unique_ptr<Team> team_ KVTRIE_GUARDED_BY(mutex_);
  std::unique_ptr<CollectiveScheduler> scheduler_ KVTRIE_GUARDED_BY(mutex_);
  Clock::time_point stepped_;  // When the last step ended. Only the thread that steps uses it.
};

}  // namespace kvtrie
