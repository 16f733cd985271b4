#include "kernels/cuda/runtime/device_profiles.h"

#include "kernels/cuda/launch/multiplier.h"

namespace kvtrie::cuda {

Result<const SpanWeights*> LoadedProfile::SpanOf(const Part& part) const {
  const Result<const SpanModel*> span = codec.profile->SpanOf(part);
  KVTRIE_RETURN_IF_ERROR(span.status());
  const SpanWeights& weights = spans[static_cast<size_t>(*span - codec.profile->spans().data())];
  if (weights.groups.empty()) return Invalid("the part lies outside the rank's layers");
  return &weights;
}

std::shared_ptr<const LoadedProfile> DeviceProfiles::Find(const CodecSpec& codec, Direction direction) {
  const MutexLock lock(loaded_mutex_);
  const auto found = std::ranges::find_if(loaded_, [&](const auto& one) {
    return one->codec.profile->hash() == codec.profile->hash() && one->codec.quality == codec.quality &&
           one->direction == direction;
  });
  if (found == loaded_.end()) return nullptr;
  loaded_.splice(loaded_.begin(), loaded_, found);
  return *found;
}

Result<std::shared_ptr<const LoadedProfile>> DeviceProfiles::Get(const CodecSpec& codec, Direction direction,
                                                                 Queue& queue) {
  if (auto found = Find(codec, direction)) return found;
  const MutexLock loading(loading_mutex_);
  if (auto found = Find(codec, direction)) return found;

  KVTRIE_RETURN_IF_ERROR(queue.scratch().multiplier->Prepare(queue));
  Arena counted;
  Queue rehearsal = queue.Rehearsal();
  LoadSpanWeights(codec, direction, *rank_, counted, rehearsal);
  KVTRIE_RETURN_IF_ERROR(rehearsal.status());
  Result<Memory> memory = budget_->Allocate(counted.used());
  while (memory.status().code() == Code::kExhausted && counted.used() <= budget_->cap() && DropUnused()) {
    if (rank_->on_eviction) rank_->on_eviction();
    memory = budget_->Allocate(counted.used());
  }
  KVTRIE_RETURN_IF_ERROR(memory.status());

  Arena resident(memory->bytes);
  auto loaded = std::make_shared<const LoadedProfile>(
      LoadedProfile{codec, direction, *memory, LoadSpanWeights(codec, direction, *rank_, resident, queue)});
  KVTRIE_RETURN_IF_ERROR(queue.Finish());
  const MutexLock lock(loaded_mutex_);
  return loaded_.emplace_front(std::move(loaded));
}

bool DeviceProfiles::DropUnused() {
  const MutexLock lock(loaded_mutex_);
  for (auto one = loaded_.end(); one != loaded_.begin();) {
    if ((--one)->use_count() > 1) continue;
    loaded_.erase(one);
    return true;
  }
  return false;
}

}  // namespace kvtrie::cuda
