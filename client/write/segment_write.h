#pragma once

#include <functional>
#include <vector>

#include "client/lookup/block_locations.h"
#include "client/write/batch_encoder.h"
#include "client/write/readiness.h"

namespace kvtrie {

// One segment that a client is about to write, or its share of one.
struct SegmentWrite {
  struct Piece {
    Part in_segment;
    Part in_model;           // What must be ready before it is encoded.
    uint64_t raw_bytes = 0;  // At most.
  };

  SegmentKey key;
  std::vector<Piece> pieces;
  std::function<Result<Bytes>(const Piece&)> encode;  // Gives a whole frame. Any thread may call.
  bool only_copies = false;                           // Encoding it then costs less than a change of threads.
  std::optional<FrameOrder> order;  // In place of `encode`, for a BatchEncoder. Each piece gives it its part.
  std::vector<SharedNode> targets;
  bool leaves_replicas_out = false;   // They lack the tokens before it, so they get it by a repair.
  const KeyChain* rows_of = nullptr;  // Set for a prompt's rows, if they need no other prompt's.
};

}  // namespace kvtrie
