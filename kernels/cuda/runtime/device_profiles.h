#pragma once

#include <list>

#include "common/base/mutex.h"
#include "kernels/cuda/launch/span_weights.h"
#include "kernels/cuda/runtime/memory.h"

namespace kvtrie::cuda {

struct LoadedProfile {
  CodecSpec codec;
  Direction direction = Direction::kDecode;
  Memory memory;
  std::vector<SpanWeights> spans;

  // It fails unless the part is a span that the rank holds some of.
  [[nodiscard]] Result<const SpanWeights*> SpanOf(const Part& part) const;
};

// The profiles that are on the GPU. Those that no job uses make room for a new one. Any thread may call.
class DeviceProfiles {
 public:
  // Both must outlive it.
  DeviceProfiles(const AcceleratorOptions& rank, Budget& budget) : rank_(&rank), budget_(&budget) {}

  // If it has to load, it uses the queue and leaves it finished.
  Result<std::shared_ptr<const LoadedProfile>> Get(const CodecSpec& codec, Direction direction, Queue& queue);

  // Null unless it is loaded.
  std::shared_ptr<const LoadedProfile> Find(const CodecSpec& codec, Direction direction);

 private:
  bool DropUnused();

  const AcceleratorOptions* rank_;
  Budget* budget_;
  Mutex loading_mutex_;
  Mutex loaded_mutex_;
  std::list<std::shared_ptr<const LoadedProfile>> loaded_
      KVTRIE_GUARDED_BY(loaded_mutex_);  // Most recently used first.
};

}  // namespace kvtrie::cuda
