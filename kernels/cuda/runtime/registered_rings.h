#pragma once

#include <condition_variable>
#include <list>
#include <thread>

#include "common/base/mutex.h"
#include "common/buffer/shared_bytes.h"
#include "kernels/cuda/runtime/lane.h"

namespace kvtrie::cuda {

// The rings of connections that DMA may read. Each stays mapped until it is unregistered, soon after its connection has
// ended. Both that and registering can wait for the GPU, so a thread of its own does them. Any thread may call.
class RegisteredRings {
 public:
  // Only this stream reads the rings.
  RegisteredRings(int ordinal, Stream stream) : ordinal_(ordinal), stream_(std::move(stream)) {}

  // It never waits. The first call for a ring has it registered, and one that the driver refuses stays false.
  bool Has(const SharedBytes& mapping);

 private:
  enum class State : uint8_t { kNew, kRegistered, kRefused };

  struct Ring {
    SharedBytes mapping;
    State state = State::kNew;
  };

  void Run(const std::stop_token& stop);
  void Unregister(std::list<Ring> rings) const;

  const int ordinal_;
  const Stream stream_;
  Mutex mutex_;
  std::condition_variable_any added_;
  std::list<Ring> rings_ KVTRIE_GUARDED_BY(mutex_);  // Only the thread removes any.
  std::jthread thread_ KVTRIE_GUARDED_BY(mutex_);    // From the first ring on. Last, since it uses the rest.
};

}  // namespace kvtrie::cuda
