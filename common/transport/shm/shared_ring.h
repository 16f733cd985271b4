// A ring in a System V segment that only its two ends share. The kernel frees it when both are gone, however they go.
#pragma once

#include "common/transport/ring_stream.h"

namespace kvtrie {

// Equal for the processes of one user in one IPC namespace of one machine. Zero if those cannot be told.
uint64_t MemoryDomain();

struct SharedSegment {
  int id = 0;
  std::shared_ptr<void> memory;
  RingShape shape;
};

// The node's end.
Result<SharedSegment> CreateSegment(const Secret& secret, RingShape shape);

// The client's end. It writes nothing to a segment that is not the ticket's.
Result<SharedSegment> JoinSegment(int id, ByteSpan secret, RingShape shape);

std::unique_ptr<ByteStream> MakeSharedRing(std::unique_ptr<ByteStream> socket, SharedSegment segment, Side side);

}  // namespace kvtrie
