#pragma once

#include "client/api/requests.h"
#include "client/pipeline/context.h"
#include "client/pipeline/frame_encoder.h"

namespace kvtrie {

// Stores what the node lacks of one prompt, encoding the next frames while the last ones are sent. The view must be
// valid. The first `decoded_tokens` have been quantised once already, and are sent raw rather than lose more.
Outcome WritePrompt(const PipelineContext& context, const FrameEncoder& encoder, const KeyChain& keys, const KvView& kv,
                    uint32_t decoded_tokens, Deadline deadline);

}  // namespace kvtrie
