// A pipe through a segment of memory that only its two ends share. A body is read where the sender put it, which UCX's
// own shared memory allows only up to 64 KiB.
#pragma once

#include <array>
#include <memory>

#include "common/transport/pipe.h"

namespace kvtrie {

using Secret = std::array<uint8_t, 16>;

// Equal for the processes of one user in one IPC namespace of one machine. Zero if those cannot be told.
uint64_t MemoryDomain();

struct SharedOffer {
  std::unique_ptr<Pipe> pipe;
  int segment = 0;
};

// The node's end. The kernel frees the segment when both ends are gone, however they go.
Result<SharedOffer> OfferSharedPipe(const Secret& secret);

// The client's end. It writes nothing to a segment that is not the ticket's.
Result<std::unique_ptr<Pipe>> JoinSharedPipe(int segment, ByteSpan secret);

}  // namespace kvtrie
