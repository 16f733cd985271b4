// Looks up and fetches paths that belong to no prompt at hand, and of which any may be missing.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "client/core/context.h"
#include "client/lookup/block_locations.h"
#include "client/lookup/fanout.h"

namespace kvtrie::near {

inline LookupOptions Peek() { return {.purpose = v1::LookupRequest::PURPOSE_PEEK}; }

// kNotFound if every owner that was asked has answered, and no node holds all of the path.
Status PresenceOf(const PlacementRange& placement, const BlockPath& path);

// Whether no replica has what was wanted, as against a failure to find out.
inline bool IsGone(const Status& status) { return status.code() == Code::kNotFound || status.code() == Code::kDamaged; }

struct Gathering {
  std::vector<BlockPath> paths;
  std::vector<Part> shard;  // As in FetchRequest.
  LookupOptions lookup_options = Peek();

  // Says whether the path has now given all that is wanted. Until then, further replicas are asked. Calls do not
  // overlap, and kDamaged has the node drop the frame's segment.
  std::function<Result<bool>(size_t path, ByteSpan frame)> take;
};

struct Gathered {
  std::vector<Status> statuses;  // For each path.
  uint64_t bytes = 0;
};

Gathered Gather(const PipelineContext& context, const Gathering& gathering, Deadline deadline);

}  // namespace kvtrie::near
