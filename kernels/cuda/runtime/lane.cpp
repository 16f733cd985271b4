#include "kernels/cuda/runtime/lane.h"

#include "common/base/limits.h"
#include "kernels/cuda/launch/multiplier.h"
#include "kernels/cuda/launch/preload.h"
#include "kernels/cuda/runtime/aborts.h"

namespace kvtrie::cuda {

// An engine's streams have the least priority, unless it asks for more.
Result<Stream> MakeStream(Urgency urgency) {
  int least = 0;
  int greatest = 0;
  KVTRIE_RETURN_IF_ERROR(Checked(cudaDeviceGetStreamPriorityRange(&least, &greatest), "make a stream"));
  cudaStream_t stream = nullptr;
  KVTRIE_RETURN_IF_ERROR(Checked(
      cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgency == Urgency::kUrgent ? greatest : least),
      "make a stream"));
  return Stream(stream, cudaStreamDestroy);
}

Result<std::unique_ptr<Lane>> Lane::Make(Budget& budget, size_t bytes) {
  const auto aligned = [](size_t size) { return size / Arena::kAlignment * Arena::kAlignment; };
  KVTRIE_RETURN_IF_ERROR(PreloadKernels());
  std::unique_ptr<Lane> lane(new Lane);
  Result<Memory> device = budget.Allocate(aligned(bytes));
  KVTRIE_RETURN_IF_ERROR(device.status());
  lane->device_ = *std::move(device);
  Result<Memory> pinned = AllocatePinned(aligned(bytes / 4));
  KVTRIE_RETURN_IF_ERROR(pinned.status());
  lane->pinned_ = *std::move(pinned);
  for (const Urgency urgency : {Urgency::kUsual, Urgency::kUrgent}) {
    Result<Stream> stream = MakeStream(urgency);
    KVTRIE_RETURN_IF_ERROR(stream.status());
    lane->streams_.at(static_cast<size_t>(urgency)) = *std::move(stream);
  }

  const size_t workspace = aligned(std::min<size_t>(bytes / 16, 32 * kMiB));
  lane->multiplier_ = Multiplier::Shared();
  lane->scratch_ = {lane->device_.bytes.subspan(workspace), lane->pinned_.bytes, lane->device_.bytes.first(workspace),
                    lane->multiplier_.get()};
  return lane;
}

// A collective that is being aborted may still use them.
Lane::~Lane() {
  for (const auto& part : std::initializer_list<std::shared_ptr<void>>{streams_[0], streams_[1], multiplier_,
                                                                       pinned_.owner, device_.owner})
    ReleaseAfterAborts(part);
}

}  // namespace kvtrie::cuda
