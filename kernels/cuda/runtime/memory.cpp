#include "kernels/cuda/runtime/memory.h"

#include <map>

#include "common/base/mutex.h"
#include "kernels/cuda/launch/arena.h"
#include "kernels/cuda/runtime/aborts.h"

namespace kvtrie::cuda {
namespace {

Memory Owned(void* data, size_t bytes, cudaError_t (*release)(void*)) {
  return {{data, [release](void* memory) { ReleaseAfterAborts({memory, release}); }},
          {static_cast<uint8_t*>(data), bytes}};
}

}  // namespace

Result<Memory> AllocatePinned(size_t bytes) {
  void* data = nullptr;
  KVTRIE_RETURN_IF_ERROR(Checked(cudaHostAlloc(&data, bytes, cudaHostAllocDefault), "pin memory"));
  return Owned(data, bytes, cudaFreeHost);
}

Result<size_t> SpareDeviceBytes() {
  size_t free = 0;
  size_t total = 0;
  KVTRIE_RETURN_IF_ERROR(Checked(cudaMemGetInfo(&free, &total), "tell its free memory"));
  return free / 2;
}

struct Budget::State {
  Status Reserve(size_t bytes) KVTRIE_REQUIRES(mutex) {
    if (all.owner) return {};
    void* data = nullptr;
    KVTRIE_RETURN_IF_ERROR(Checked(cudaMalloc(&data, bytes), "allocate memory"));
    all = Owned(data, bytes, cudaFree);
    return {};
  }

  Mutex mutex;
  Memory all KVTRIE_GUARDED_BY(mutex);
  std::map<size_t, size_t> pieces KVTRIE_GUARDED_BY(mutex);  // From where each begins to where it ends.
};

Budget::Budget(size_t cap) : cap_(cap), state_(std::make_shared<State>()) {}

Status Budget::Reserve() {
  const MutexLock lock(state_->mutex);
  return state_->Reserve(cap_);
}

Result<Memory> Budget::Allocate(size_t bytes) {
  const size_t room = RoundUp(std::max<size_t>(bytes, 1), Arena::kAlignment);
  const MutexLock lock(state_->mutex);
  size_t at = 0;
  for (const auto& [begin, end] : state_->pieces) {
    if (at + room <= begin) break;
    at = end;
  }
  if (at + room > cap_)
    return Error(Code::kExhausted, bytes, " more bytes on the GPU do not fit the ", cap_,
                 " that gpu_memory has for them");
  if (!state_->all.owner) {
    const Result<size_t> spare = SpareDeviceBytes();
    KVTRIE_RETURN_IF_ERROR(spare.status());
    if (*spare < cap_) return Error(Code::kExhausted, "the GPU cannot spare ", cap_, " more bytes of gpu_memory");
    KVTRIE_RETURN_IF_ERROR(state_->Reserve(cap_));
  }
  state_->pieces[at] = at + room;
  const std::span<uint8_t> piece = state_->all.bytes.subspan(at, bytes);
  ASAN_UNPOISON_MEMORY_REGION(piece.data(), bytes);
  const auto release = [state = state_, at, bytes](void* memory) {
    ASAN_POISON_MEMORY_REGION(memory, bytes);
    const MutexLock relock(state->mutex);
    state->pieces.erase(at);
  };
  return Memory{{piece.data(), release}, piece};
}

}  // namespace kvtrie::cuda
