// Tells the eviction policy of a lookup, prompt by prompt.
#pragma once

#include <string>
#include <vector>

#include "common/base/result.h"
#include "common/keys/segment_key.h"
#include "kvtrie/v1/cache.pb.h"
#include "services/eviction/policy.h"
#include "services/shard/entry.h"

namespace kvtrie {

// What a lookup says of the prompts that its paths belong to. It points into the request.
struct PathOrigins {
  std::span<const v1::LookupRequest::Strand* const> cache_groups;
  std::span<const float> log_probabilities;

  static Result<PathOrigins> Of(const v1::LookupRequest& request, size_t paths);
};

class Visits {
 public:
  Visits(const std::string& tenant, v1::LookupRequest::Purpose purpose, const PathOrigins& origins, size_t paths);

  // For each of the lookup's paths in turn: the entries along it, and the token up to which they serve it.
  void Add(const BlockPath& path, std::span<Entry* const> stored, uint32_t end);

  // Returns the stamps that it proposes, each with the index of its cache group.
  [[nodiscard]] std::vector<std::pair<uint32_t, ProposedStamp>> Tell(EvictionPolicy& policy) const;

 private:
  const std::string* tenant_;
  v1::LookupRequest::Purpose purpose_;
  PathOrigins origins_;
  std::vector<Visit::Stop> stops_;
  std::vector<size_t> first_stops_ = {0};  // For each path, and one more.
};

}  // namespace kvtrie
