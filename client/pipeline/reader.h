#pragma once

#include "client/api/requests.h"
#include "client/pipeline/context.h"

namespace kvtrie {

// Fetches up to the first `length` tokens of a prompt into a valid view, decoding frames while the next ones arrive.
// It trusts the node for nothing: a token counts only once verified frames have covered all its layers and heads.
Outcome ReadPrompt(const PipelineContext& context, const KeyChain& keys, uint32_t length, const KvView& destination,
                   Deadline deadline);

}  // namespace kvtrie
