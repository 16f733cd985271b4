// Chooses the stored segments that some segments of a put are to be coded against, and fetches them.
#pragma once

#include <span>
#include <vector>

#include "client/extensions/near_duplicates/base_frame.h"
#include "client/extensions/near_duplicates/candidates.h"

namespace kvtrie::near {

struct Base {
  Candidate candidate;
  std::vector<SharedBase> frames;  // Of some of the parts, or of all.
};

// The segments rise, lie within kSearchTokens, and have the same keys, profile and pieces. The best base comes first.
std::vector<Base> ChooseBases(const PipelineContext& context, std::span<SegmentWrite* const> segments,
                              Deadline deadline);

// The bases of one frame, with a reference to each.
struct Referred {
  std::vector<SharedBase> frames;
  std::vector<residual::Reference> references;
  std::vector<const Candidate*> candidates;
};

Referred Refer(std::span<const Base> bases, TokenRange range, const Part& part);

}  // namespace kvtrie::near
