#include "kernels/cuda/runtime/fence.h"

#include <thread>

#include "kernels/cuda/runtime/context.h"

namespace kvtrie::cuda {
namespace {

class EventFence final : public Fence {
 public:
  EventFence(int ordinal, cudaEvent_t event) : ordinal_(ordinal), event_(event) {}
  EventFence(const EventFence&) = delete;
  EventFence& operator=(const EventFence&) = delete;

  ~EventFence() override {
    const DeviceScope scope(ordinal_);
    cudaEventDestroy(event_);
  }

  // Were a lane to wait for it instead, its call could not end at the deadline.
  [[nodiscard]] Status Wait(Deadline deadline) const override {
    const DeviceScope scope(ordinal_);
    KVTRIE_RETURN_IF_ERROR(scope.status());
    while (true) {
      if (const cudaError_t state = cudaEventQuery(event_); state != cudaErrorNotReady)
        return Checked(state, "do the engine's work");
      if (Passed(deadline))
        return Error(Code::kDeadlineExceeded, "the deadline passed while the engine's stream was busy");
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
  }

 private:
  int ordinal_;
  cudaEvent_t event_;
};

}  // namespace

Result<std::shared_ptr<const Fence>> MarkStream(int ordinal, void* stream) {
  const DeviceScope scope(ordinal);
  KVTRIE_RETURN_IF_ERROR(scope.status());
  // Asking about an event of a capture would spoil that. This does not, though the legacy stream answers with an error.
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  const cudaError_t asked = cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &capture);
  if (asked == cudaErrorStreamCaptureImplicit || (asked == cudaSuccess && capture != cudaStreamCaptureStatusNone))
    return Error(Code::kUnavailable,
                 "the engine's stream is capturing a CUDA graph, in which KV cannot be stored or loaded");
  KVTRIE_RETURN_IF_ERROR(Checked(asked, "mark the engine's stream"));
  cudaEvent_t event = nullptr;
  KVTRIE_RETURN_IF_ERROR(Checked(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "make an event"));
  const std::shared_ptr<const Fence> fence = std::make_shared<EventFence>(ordinal, event);
  KVTRIE_RETURN_IF_ERROR(
      Checked(cudaEventRecord(event, static_cast<cudaStream_t>(stream)), "mark the engine's stream"));
  return fence;
}

}  // namespace kvtrie::cuda
