// The GPU's memory and pinned memory, each freed by its owner's end.
#pragma once

#include <memory>
#include <span>

#include "kernels/cuda/launch/errors.h"

namespace kvtrie::cuda {

struct Memory {
  std::shared_ptr<void> owner;
  std::span<uint8_t> bytes;
};

Result<Memory> AllocatePinned(size_t bytes);

// What may be taken of the current GPU: half of what is free, since the engine has yet to allocate some.
Result<size_t> SpareDeviceBytes();

// One allocation on the current GPU, dealt out in pieces, which may outlive it. Any thread may call.
class Budget {
 public:
  explicit Budget(size_t cap);

  [[nodiscard]] size_t cap() const { return cap_; }

  // Makes the allocation, unless it has.
  Status Reserve();

  // The piece is aligned to Arena::kAlignment, and its stream's work must end before it does. Without Reserve, the
  // first one makes the allocation if the GPU can spare it.
  Result<Memory> Allocate(size_t bytes);

 private:
  struct State;

  size_t cap_;
  std::shared_ptr<State> state_;
};

}  // namespace kvtrie::cuda
