// Moves the opaque state of one prefix, in checksummed pieces. docs/formats.md has the layout.
#pragma once

#include "client/core/context.h"
#include "client/lookup/block_locations.h"
#include "client/types/requests.h"
#include "client/write/segment_write.h"

namespace kvtrie {

inline constexpr uint64_t kStatePieceBytes = 4 * kMiB;
inline constexpr uint64_t kMaxStateBytes = kMaxHeads * kStatePieceBytes;

// The state after all tokens of `keys`, with no targets yet. Neither may be empty, and the state must be within the
// limit.
SegmentWrite PackState(const PipelineContext& context, const KeyChain& keys, ByteSpan state);

// Fetches the state after exactly `length` tokens: all of it, or nothing.
Outcome ReadState(const PipelineContext& context, const KeyChain& keys, uint32_t length,
                  const PlacementRange& placement, bool arriving, Deadline deadline);

}  // namespace kvtrie
