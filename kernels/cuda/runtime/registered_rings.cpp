#include "kernels/cuda/runtime/registered_rings.h"

#include "kernels/cuda/runtime/aborts.h"
#include "kernels/cuda/runtime/context.h"

namespace kvtrie::cuda {
namespace {

constexpr auto kSweepInterval = std::chrono::seconds(1);

}  // namespace

bool RegisteredRings::Has(const SharedBytes& mapping) {
  const MutexLock lock(mutex_);
  const auto known = std::ranges::find(rings_, mapping.owner, [](const Ring& ring) { return ring.mapping.owner; });
  if (known != rings_.end()) return known->state == State::kRegistered;
  if (!thread_.joinable()) thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); });
  rings_.push_back({mapping});
  added_.notify_one();
  return false;
}

void RegisteredRings::Run(const std::stop_token& stop) {
  const DeviceScope scope(ordinal_);
  for (bool ends = false; !ends;) {
    MutexLock lock(mutex_);
    const auto first_new = [this]()
                               KVTRIE_REQUIRES(mutex_) { return std::ranges::find(rings_, State::kNew, &Ring::state); };
    added_.wait_for(mutex_, stop, kSweepInterval,
                    [&]() KVTRIE_REQUIRES(mutex_) { return first_new() != rings_.end(); });
    ends = stop.stop_requested();
    std::list<Ring> closed;
    for (auto next = rings_.begin(); next != rings_.end();) {
      const auto ring = next++;
      if (ends || ring->mapping.owner.use_count() == 1) closed.splice(closed.end(), rings_, ring);
    }
    Ring* const ring = first_new() == rings_.end() ? nullptr : &*first_new();
    lock.unlock();

    if (!closed.empty()) Unregister(std::move(closed));
    if (ring == nullptr) continue;
    const ByteSpan memory = ring->mapping.span;
    const bool registered = scope.status().ok() && cudaHostRegister(const_cast<uint8_t*>(memory.data()), memory.size(),
                                                                    cudaHostRegisterDefault) == cudaSuccess;
    const MutexLock relock(mutex_);
    ring->state = registered ? State::kRegistered : State::kRefused;
  }
}

void RegisteredRings::Unregister(std::list<Ring> rings) const {
  cudaStreamSynchronize(stream_.get());
  for (Ring& ring : rings) {
    if (ring.state != State::kRegistered) continue;
    ReleaseAfterAborts({const_cast<uint8_t*>(ring.mapping.span.data()),
                        [kept = std::move(ring.mapping.owner)](void* memory) { cudaHostUnregister(memory); }});
  }
}

}  // namespace kvtrie::cuda
