// Cuts any number of jobs into batches that fit a queue's scratch.
#pragma once

#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include "kernels/cuda/launch/frame_tables.h"
#include "kernels/format/profile.h"

namespace kvtrie::cuda {

// The most of `count` jobs that fit, or zero. `launch(queue, n)` must take the scratch of the first n.
template <typename Launch>
size_t MostThatFit(const Queue& queue, size_t count, const Launch& launch) {
  const auto load_of = [&](size_t jobs) {
    Queue rehearsal = queue.Rehearsal();
    launch(rehearsal, jobs);
    return rehearsal.LoadSince(queue.level());
  };
  // A rehearsal takes time for each job, so the first is of a few.
  const size_t sample = std::min<size_t>(count, queue.width());
  double load = load_of(sample);
  if (load > 1) return 0;
  size_t jobs = std::min({count, kMaxBatchFrames, static_cast<size_t>(static_cast<double>(sample) / load)});
  while (jobs > sample && (load = load_of(jobs)) > 1)
    jobs = std::max(sample, std::min(jobs - 1, static_cast<size_t>(static_cast<double>(jobs) / load)));
  return jobs;
}

// The same for frames that can share a batch. A decoder takes all spans together, and gives no part.
inline auto BatchKey(const CodecSpec& codec, const Part& part) {
  return std::tuple(codec.id, codec.profile ? codec.profile->hash() : Digest(), codec.quality, codec.widths.keys,
                    codec.widths.values, codec.id == CodecId::kPredictive ? part : Part());
}

template <typename Job>
using Runs = std::map<decltype(BatchKey({}, {})), std::vector<Job*>>;

inline Status NoKernels() { return Error(Code::kExhausted, "the codec has no kernels for this model"); }
inline Status Refused() {
  return Invalid("the KV is not finite, or lies far outside what the profile was calibrated on");
}
inline Status DeadlinePassed() { return Error(Code::kDeadlineExceeded, "the deadline passed before the GPU's turn"); }

}  // namespace kvtrie::cuda
