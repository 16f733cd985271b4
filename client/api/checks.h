// What makes options or a request wrong in themselves, whatever the cache holds.
#pragma once

#include <optional>

#include "client/api/options.h"
#include "client/core/rank_shard.h"
#include "client/types/requests.h"

namespace kvtrie {

Status CheckOptions(const ClientOptions& options);

// The model's, unless an extension has its own.
const Geometry& GeometryOfViews(const ClientOptions& options);

// Empty unless the options name the codec turbo.
Result<std::optional<TurboWidths>> TurboWidthsOf(const ClientOptions& options);

Status CheckGet(const GetRequest& request, const RankShard& shard);
Status CheckPut(const PutRequest& request, const RankShard& shard, const std::string& state_format);
Status CheckObject(ByteSpan bytes, std::chrono::milliseconds ttl);

// Fails if storing such KV would pass it off as better than it is.
Status CheckProvenance(const Provenance& provenance, Quality quality, std::optional<TurboWidths> turbo);

}  // namespace kvtrie
