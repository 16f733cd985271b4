// Takes payloads from the host to where the decoding kernels read them.
#pragma once

#include "kernels/cuda/launch/frame_tables.h"

namespace kvtrie::cuda {

struct Decoding {
  DecodeJob* job = nullptr;
  FrameJob frame;          // Without a payload on the GPU, the job's is copied there.
  bool is_pinned = false;  // The job's payload lies in pinned memory.
  predictive::ExpandedHead head;
};

// Reads what a launcher must know of a payload on the host. It sets the job's status.
Decoding ParseJob(DecodeJob& job);

// Brings the payloads that are still on the host to the GPU. Each crosses while the next is being copied to pinned
// memory, if it must be. A coded first token is replaced there.
std::vector<FrameJob> Stage(Queue& queue, std::span<Decoding* const> batch);

}  // namespace kvtrie::cuda
