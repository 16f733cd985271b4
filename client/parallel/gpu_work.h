#pragma once

#include "client/parallel/device.h"
#include "client/write/readiness.h"
#include "common/base/mutex.h"
#include "common/keys/key_chain.h"

namespace kvtrie {

// What one request has of the GPU: its order after the engine's stream, and its turns with the other ranks.
class GpuWork {
 public:
  // On the engine's thread. `job` is the name that all ranks give the request, or zero.
  GpuWork(Device& device, GpuPlace place, uint64_t job)
      : accelerator_(device.Open(place.ordinal)),
        stream_(place.stream),
        scheduler_(job != 0 ? device.scheduler() : nullptr),
        job_(job) {}

  // The rest may be called only if this is ok, but for Mark and Leave.
  [[nodiscard]] Status status() const { return accelerator_.status(); }
  [[nodiscard]] Accelerator& accelerator() const { return **accelerator_; }

  // On the engine's thread: these layers may be touched once the stream has done its work so far.
  void Mark(const Readiness::Layers& layers);

  // The layers must have been marked.
  Status Await(const Part& part, Deadline deadline);

  [[nodiscard]] bool named_to_team() const { return scheduler_ != nullptr; }
  [[nodiscard]] bool has_team() const { return scheduler_ != nullptr && scheduler_->error().ok(); }

  // The job's next collective op. It is dropped if the ranks differ in their keys or first tokens. One thread may call.
  Status Attend(Direction direction, const KeyChain& keys, uint32_t first_token, Deadline deadline,
                const std::function<Status(Team&)>& action) {
    const uint64_t turn = uint64_t{first_token} << 32 | turns_++;
    return scheduler_->Attend({job_, keys.At(keys.size()), turn, direction == Direction::kEncode}, deadline, action);
  }

  // For a request that is named to the team.
  [[nodiscard]] const CollectiveScheduler& scheduler() const { return *scheduler_; }

  // However a request ends, the other ranks stop waiting for it.
  void Leave() const {
    if (scheduler_ != nullptr) scheduler_->Drop(job_);
  }

 private:
  struct Marked {
    Readiness::Layers layers;
    Result<std::shared_ptr<const Fence>> fence;
  };

  Result<Accelerator*> accelerator_;
  void* stream_;
  CollectiveScheduler* scheduler_;
  uint64_t job_;
  uint32_t turns_ = 0;

  Mutex mutex_;
  std::vector<Marked> marks_ KVTRIE_GUARDED_BY(mutex_);
  Readiness::Layers marked_ KVTRIE_GUARDED_BY(mutex_);
};

}  // namespace kvtrie
