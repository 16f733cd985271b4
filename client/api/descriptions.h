// What servers say of themselves, under the names that they serve. All of a tenant's clients see the same, whatever
// their model.
#pragma once

#include <string>
#include <vector>

#include "client/core/context.h"
#include "common/base/deadline.h"

namespace kvtrie {

// The name of the label that they are stored under, which is no model's.
inline constexpr const char* kDescriptionsLabel = "(descriptions of servers)";

// Both block. It is kept from eviction for its `ttl`, which storing the same bytes again prolongs.
Status StoreDescription(const PipelineContext& context, const std::string& name, ByteSpan bytes,
                        std::chrono::milliseconds ttl, Deadline deadline);

// The newest 64 that each replica has. It counts towards no hit rate.
Result<std::vector<Bytes>> LoadDescriptions(const PipelineContext& context, const std::string& name, Deadline deadline);

}  // namespace kvtrie
