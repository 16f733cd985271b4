#include "services/shard/visits.h"

#include <algorithm>

#include "services/shard/catalog.h"

namespace kvtrie {
namespace {

std::vector<Evictable*> EntriesOf(std::span<const Visit::Stop> stops) {
  std::vector<Evictable*> entries(stops.size());
  std::ranges::transform(stops, entries.begin(), &Visit::Stop::entry);
  return entries;
}

}  // namespace

Result<PathOrigins> PathOrigins::Of(const v1::LookupRequest& request, size_t paths) {
  const PathOrigins origins = {
      {request.strands().data(), static_cast<size_t>(request.strands_size())},
      {request.log_probabilities().data(), static_cast<size_t>(request.log_probabilities_size())}};
  uint64_t covered = 0;
  for (const v1::LookupRequest::Strand& cache_group : request.strands()) covered += cache_group.paths();
  if (!origins.cache_groups.empty() && covered != paths) {
    return Invalid("a lookup's strands cover ", covered, " paths, and it has ", paths);
  }
  if ((!origins.log_probabilities.empty() && origins.log_probabilities.size() != paths) ||
      !std::ranges::all_of(origins.log_probabilities, [](float value) { return value <= 0; })) {
    return Invalid("a lookup has a log-probability for each path or for none, and none is positive or NaN");
  }
  return origins;
}

Visits::Visits(const std::string& tenant, v1::LookupRequest::Purpose purpose, const PathOrigins& origins, size_t paths)
    : tenant_(&tenant), purpose_(purpose), origins_(origins) {
  stops_.reserve(paths);
  first_stops_.reserve(paths + 1);
}

void Visits::Add(const BlockPath& path, std::span<Entry* const> stored, uint32_t end) {
  std::optional<float> prior;
  if (!origins_.log_probabilities.empty()) prior = origins_.log_probabilities[first_stops_.size() - 1];
  for (Entry* const entry : stored) stops_.push_back({entry, 0, path.range, prior});
  if (end < path.range.end) {
    const Link& next = path.slots.at((end - path.range.begin) / kLinkTokens);
    stops_.push_back({nullptr, NameOfSegment(*tenant_, next), {end, path.range.end}, prior});
  }
  first_stops_.push_back(stops_.size());
}

std::vector<std::pair<uint32_t, ProposedStamp>> Visits::Tell(EvictionPolicy& policy) const {
  std::vector<std::pair<uint32_t, ProposedStamp>> stamps;
  // The bases of near-duplicates belong to no cache group.
  if (origins_.cache_groups.empty() || purpose_ == v1::LookupRequest::PURPOSE_PIN) {
    policy.Shelter(EntriesOf(stops_));
    return stamps;
  }
  const bool writes = purpose_ == v1::LookupRequest::PURPOSE_WRITE;
  const auto stops_of = [this](size_t first_path, size_t paths) {
    return std::span(stops_).first(first_stops_[first_path + paths]).subspan(first_stops_[first_path]);
  };
  size_t path = 0;
  for (size_t index = 0; index < origins_.cache_groups.size(); ++index) {
    const v1::LookupRequest::Strand& cache_group = *origins_.cache_groups[index];
    Visit visit = {writes, cache_group.tokens(), stops_of(path, cache_group.paths())};
    path += cache_group.paths();
    if (cache_group.states() || visit.stops.empty()) {
      policy.Touch(EntriesOf(visit.stops));
      continue;
    }
    // A writer asks about one prompt, whose states follow its rows. Its own state comes last.
    if (writes && index + 1 < origins_.cache_groups.size() && origins_.cache_groups[index + 1]->states()) {
      const std::span states = stops_of(path, origins_.cache_groups[index + 1]->paths());
      if (!states.empty()) visit.state = states.back().name;
    }
    if (const std::optional<ProposedStamp> proposed = policy.Observe(visit)) stamps.emplace_back(index, *proposed);
  }
  return stamps;
}

}  // namespace kvtrie
