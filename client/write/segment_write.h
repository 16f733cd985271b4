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
    Part in_model;                // What must be ready before it is encoded.
    uint64_t raw_bytes = 0;       // Of its KV or other contents.
    std::function<Bytes()> make;  // Gives the whole frame, once, of a piece that needs no codec.
  };

  // The owners that hold the placement range up to `begin`. A joint write tries those that are late too, or its ranks
  // might each choose another.
  void AddressTo(const PlacementRange& placement, uint32_t begin, bool joint = false) {
    for (const Replica& replica : placement.replicas) {
      if (!replica.owner) continue;
      if (replica.end >= begin && (replica.answered || joint)) {
        targets.push_back(replica.node);
      } else {
        leaves_replicas_out = true;
      }
    }
  }

  SegmentKey key;
  std::vector<Piece> pieces;
  FrameOrder order;             // For the pieces of KV, each of which gives it its part.
  uint64_t expected_bytes = 0;  // Of the frames of all its writers.
  std::vector<SharedNode> targets;
  bool leaves_replicas_out = false;   // They are late, or lack the tokens before it, so they get it by a repair.
  const KeyChain* rows_of = nullptr;  // Set for a prompt's rows, if they need no other prompt's.
};

}  // namespace kvtrie
