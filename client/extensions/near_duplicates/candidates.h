// Finds the stored segments that have much of a prompt's text.
#pragma once

#include <vector>

#include "client/core/context.h"
#include "client/extensions/near_duplicates/information.h"
#include "client/extensions/near_duplicates/similarity_record.h"

namespace kvtrie::near {

// The most that one search covers, which bounds its memory.
inline constexpr uint32_t kSearchTokens = 16 * kBlockTokens;

struct Candidate {
  SimilarityRecord record;
  Neighbour shared;
  std::vector<BlockPath> notes;  // Its similarity record, and the MinHash keys that led to that.
};

struct Candidates {
  std::vector<Candidate> found;  // By the information that they share, most first. Their segments may be gone.
  uint64_t bytes = 0;            // Fetched.
  Status error;
};

// The tokens that a search of `range` may find runs in.
TokenRange SurroundingsOf(TokenRange range, uint32_t prompt_tokens);

// `information` covers the surroundings.
Candidates FindCandidates(const PipelineContext& context, const KeyChain& keys, TokenRange range,
                          const Information& information, Deadline deadline);

}  // namespace kvtrie::near
