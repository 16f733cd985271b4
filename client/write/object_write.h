#pragma once

#include "client/lookup/fanout.h"
#include "client/types/requests.h"
#include "client/write/segment_write.h"
#include "common/async/byte_budget.h"
#include "common/keys/object_key.h"

namespace kvtrie {

// With no targets yet. The object must outlive it, and have from 1 to kMaxObjectBytes.
SegmentWrite PackObject(const ObjectKey& key, ByteSpan object);

// For a few bytes that their key vouches for, and that so need no frame.
SegmentWrite PackBareObject(const ObjectKey& key, Bytes object);

// Sends each packed object to the owners that lack it. The outcome has only its bytes and reason.
Task<Outcome> WriteObjects(const PipelineContext& context, std::vector<SegmentWrite> objects, SaltTag salt_tag,
                           const LookupOptions& lookup_options, Deadline deadline, ByteBudget* budget = nullptr);

}  // namespace kvtrie
