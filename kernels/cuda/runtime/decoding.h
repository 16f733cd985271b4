// Takes frames through a queue and into the pages.
#pragma once

#include "kernels/cuda/launch/frame_tables.h"
#include "kernels/cuda/runtime/device_profiles.h"

namespace kvtrie::cuda {

struct Decoding {
  DecodeJob* job = nullptr;
  FrameJob frame;          // Without a payload on the GPU, the job's is copied there.
  bool is_pinned = false;  // The job's payload lies in pinned memory.
};

// Reads what a launcher must know of a payload on the host. It sets the job's status.
Decoding ParseJob(DecodeJob& job);

// Sets the status of each job that is still ok. It leaves the queue finished, and at the level that it had.
void DecodeAll(Queue& queue, std::span<Decoding> decodings, const AcceleratorOptions& rank, DeviceProfiles& profiles,
               Deadline deadline);

}  // namespace kvtrie::cuda
