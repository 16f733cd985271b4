// Asks a node what it holds of some prompts, in one round trip.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "client/pipeline/context.h"

namespace kvtrie {

struct Holdings {
  // For each block of the prompt, the tokens that the node lacks. They run to the block's end, and may be none.
  std::vector<TokenRange> missing;
  bool has_profile = false;

  // The length of the longest stored prefix.
  [[nodiscard]] uint32_t prefix() const;
};

// One for each prompt.
Result<std::vector<Holdings>> LookUp(const PipelineContext& context, std::span<const KeyChain* const> prompts,
                                     const std::optional<Digest>& profile, Deadline deadline);

// The paths through the blocks of the first `length` tokens.
std::vector<BlockPath> PathsTo(const KeyChain& keys, uint32_t length);

// The reason for a prefix that is short of its prompt only because nothing more is stored.
Status ReasonForPrefix(uint32_t prefix, const KeyChain& keys);

}  // namespace kvtrie
