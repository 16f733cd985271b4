// A base manifest lists the bases that a segment of residuals needs.
//
// It is one more frame of that segment, in a layer past the last. So it is stored, moved and evicted with the
// residuals, and a fetch of that layer finds all of a prompt's bases without them.
#pragma once

#include <set>

#include "client/lookup/lookup.h"

namespace kvtrie::near {

// Whether the client's frames may be residuals.
inline bool MayHaveBaseManifests(const PipelineContext& context) {
  return context.quality != Quality::kExact && !context.codec->own_keys;
}

// `whole` is what the segment's other frames tile.
inline Part PartOfBaseManifest(const Part& whole) { return {whole.layer_end, whole.layer_end + 1, 0, whole.head_end}; }

Bytes PackBaseManifest(const std::set<Bytes>& addresses);
bool IsBaseManifest(ByteSpan frame);

// After a claim, applies its options to the bases of what was found. Residuals that have lost one are dropped, and no
// longer count as found.
void ClaimBasesOf(const PipelineContext& context, const PromptKeys& keys, const LookupOptions& lookup_options,
                  Deadline deadline, Findings& found);

// For a read that has ended at a residual with no base. Its caller computes all later tokens, and its put stores them
// anew. So this drops every residual past that end, with no look at their bases.
void DropResidualsPast(const PipelineContext& context, const CacheGroup& cache_group, const BlockLocations& locations,
                       uint32_t end, Deadline deadline);

}  // namespace kvtrie::near
