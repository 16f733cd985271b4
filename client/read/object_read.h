// Fetches an object: all of it, or nothing. It is left in the outcome's `state`.
#pragma once

#include "client/core/context.h"
#include "client/lookup/block_locations.h"
#include "client/types/requests.h"
#include "common/keys/object_key.h"

namespace kvtrie {

Task<Outcome> ReadObject(const PipelineContext& context, ObjectKey key, const PlacementRange& placement, bool arriving,
                         Deadline deadline);

// It looks the object up first.
Task<Outcome> ReadObject(const PipelineContext& context, ObjectKey key, Deadline deadline);

}  // namespace kvtrie
