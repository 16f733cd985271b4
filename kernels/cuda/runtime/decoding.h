// Takes frames through a queue and into the pages.
#pragma once

#include "kernels/cuda/runtime/device_profiles.h"
#include "kernels/cuda/runtime/staging.h"

namespace kvtrie::cuda {

// Sets the status of each job that is still ok. It leaves the queue finished, and at the level that it had.
void DecodeAll(Queue& queue, std::span<Decoding> decodings, const AcceleratorOptions& rank, DeviceProfiles& profiles,
               Deadline deadline);

}  // namespace kvtrie::cuda
