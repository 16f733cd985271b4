// The process's buffers for frames. A reused one costs no page faults, and is often still in the CPU's cache.
#pragma once

#include "common/buffer/shared_bytes.h"

namespace kvtrie {

// Empty, with room for this many bytes and a frame's envelope.
Bytes TakeBuffer(size_t capacity);

// Of this size, with any contents.
Bytes TakeFilledBuffer(size_t size);

// The same, and from `memory` if there is one and it has room.
WritableBytes TakeFilledBuffer(size_t size, FrameMemory* memory);

// The buffer joins the pool once nothing refers to it, wherever it came from. Its bytes stay where they are.
SharedBytes ShareBuffer(Bytes buffer);

}  // namespace kvtrie
