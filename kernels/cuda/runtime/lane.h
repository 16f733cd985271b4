#pragma once

#include <array>
#include <memory>

#include "kernels/cuda/launch/queue.h"
#include "kernels/cuda/runtime/memory.h"
#include "kernels/parallel/accelerator.h"

namespace kvtrie::cuda {

using Stream = std::shared_ptr<std::remove_pointer_t<cudaStream_t>>;

// On the current GPU. It does not wait for the default stream.
Result<Stream> MakeStream(Urgency urgency);

// Scratch and pinned staging with a stream for each urgency, for one thread at a time. While one lane's kernels run,
// another's bytes are copied.
class Lane {
 public:
  // It takes `bytes` of the current GPU, and pins a quarter as much.
  static Result<std::unique_ptr<Lane>> Make(Budget& budget, size_t bytes);

  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane();

  // The queue before must have finished.
  [[nodiscard]] Queue NewQueue(Urgency urgency = Urgency::kUrgent) const { return {stream(urgency), scratch_}; }
  [[nodiscard]] const Scratch& scratch() const { return scratch_; }
  [[nodiscard]] cudaStream_t stream(Urgency urgency = Urgency::kUrgent) const {
    return streams_.at(static_cast<size_t>(urgency)).get();
  }

 private:
  Lane() = default;

  Memory device_;
  Memory pinned_;
  std::array<Stream, 2> streams_;
  std::shared_ptr<Multiplier> multiplier_;
  Scratch scratch_;
};

}  // namespace kvtrie::cuda
