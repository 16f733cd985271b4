#pragma once

#include "kernels/cuda/launch/errors.h"

namespace kvtrie::cuda {

// The driver's context of this thread, which is null until the thread has chosen a GPU.
void* CurrentContext();
void SetCurrentContext(void* context);

struct AddressRange {
  uintptr_t begin = 0;
  size_t bytes = 0;
};

// All addresses that were allocated or reserved together with this one. It is empty unless this one is mapped.
AddressRange AllocationAt(uintptr_t address);

// Makes a GPU the thread's current one, in a mode in which our allocations and waits spoil no graph that an engine is
// capturing. The thread gets back its context, not its ordinal: without a context that reads as 0, and choosing GPU 0
// would take some hundred megabytes there.
class DeviceScope {
 public:
  explicit DeviceScope(int ordinal) : status_(Checked(cudaSetDevice(ordinal), "start")) {
    cudaThreadExchangeStreamCaptureMode(&mode_);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

  ~DeviceScope() {
    cudaThreadExchangeStreamCaptureMode(&mode_);
    SetCurrentContext(previous_);
  }

  [[nodiscard]] const Status& status() const { return status_; }

 private:
  void* previous_ = CurrentContext();
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
  Status status_;
};

}  // namespace kvtrie::cuda
