#include "client/lookup/lookup.h"

#include <algorithm>

#include "client/core/extension.h"
#include "client/lookup/search.h"
#include "common/keys/state_key.h"

namespace kvtrie {
namespace {

// A listing for each link. Those hold only the newest states, so a hand-off's own is asked for by name as well.
void AddStates(const KeyChain& keys, std::string_view format, Search& search) {
  for (uint32_t begin = 0; begin < keys.size(); begin += kLinkTokens) search.AddPath(StatesAfter(keys, format, begin));
  search.AddPath(ObjectKey::Of(StateKey(keys, format, keys.size())).path());
  search.EndStates(keys);
}

std::map<uint32_t, PlacementRange> TakeStates(const KeyChain& keys, std::string_view format, Search& search) {
  std::map<uint32_t, PlacementRange> states;
  for (uint32_t begin = 0; begin < keys.size(); begin += kLinkTokens) {
    const size_t listing = search.TakePath();
    if (!search.ListsAny(listing)) continue;
    for (uint32_t length = begin + 1; length <= std::min(begin + kLinkTokens, keys.size() - 1); ++length) {
      PlacementRange placement = search.PlacementRangeOf(listing, StateKey(keys, format, length), kObjectRange);
      if (placement.range.size() > 0) states[length] = std::move(placement);
    }
  }
  states[keys.size()] = search.PlacementRangeOf(search.TakePath(), StateKey(keys, format, keys.size()), kObjectRange);
  return states;
}

Findings TakeFindings(const PipelineContext& context, const PromptKeys& keys, Search& search, Routes routes) {
  const Geometry& geometry = *context.geometry;
  const uint32_t size = keys.full.size();
  Findings found = {.full_rows = size, .windowed_rows = geometry.recurrent ? 0 : size};
  if (geometry.full_layers() > 0) found.full_rows = (routes.full = search.TakeRows(keys.full)).prefix;
  if (keys.windowed) found.windowed_rows = (routes.windowed = search.TakeRows(*keys.windowed)).prefix;
  if (geometry.has_state() && size > 0) routes.states = TakeStates(keys.full, context.state_format, search);
  for (const auto& [length, placement] : routes.states) {
    if (placement.range.size() > 0 && context.shard->whole()) found.states.push_back(length);
  }
  routes.error = routes.full.error;
  if (routes.error.ok() && !routes.states.empty()) routes.error = routes.states.at(size).error;
  if (routes.error.ok()) routes.error = routes.windowed.error;
  found.routes = std::make_shared<const Routes>(std::move(routes));
  return found;
}

bool EndsInUnnamedLink(const BlockLocations& locations, const KeyChain& keys) {
  return locations.prefix % kLinkTokens != 0 && locations.prefix != keys.size();
}

// With all placement ranges before the short link, or that would be further from eviction than they are.
void AddPrefixPaths(const BlockLocations& locations, const KeyChain& keys, std::vector<BlockPath>& paths) {
  if (!EndsInUnnamedLink(locations, keys)) return;
  for (const PlacementRange& placement : locations.placements) {
    if (placement.range.begin < locations.prefix) paths.push_back(placement.PathTo(keys, placement.range.end));
  }
}

}  // namespace

Task<std::vector<Findings>> Find(const PipelineContext& context, std::span<const PromptKeys* const> prompts,
                                 const LookupOptions& lookup_options, Deadline deadline) {
  const Geometry& geometry = *context.geometry;
  Search search(*context.router, lookup_options);
  for (const PromptKeys* keys : prompts) {
    if (geometry.full_layers() > 0) search.AddRows(keys->full);
    if (keys->windowed) search.AddRows(*keys->windowed);
    if (geometry.has_state() && keys->full.size() > 0) AddStates(keys->full, context.state_format, search);
  }
  co_await search.Run(deadline);

  const Routes common = {
      .arriving = lookup_options.arriving, .any_failure = search.AnyError(), .leases = lookup_options.leases};
  std::vector<Findings> findings;
  findings.reserve(prompts.size());
  for (const PromptKeys* keys : prompts) findings.push_back(TakeFindings(context, *keys, search, common));
  co_return findings;
}

Task<Findings> Find(const PipelineContext& context, const PromptKeys& keys, const LookupOptions& lookup_options,
                    Deadline deadline) {
  const std::array prompts = {&keys};
  std::vector<Findings> findings = co_await Find(context, prompts, lookup_options, deadline);
  co_return std::move(findings.front());
}

Task<Findings> Claim(const PipelineContext& context, const PromptKeys& keys, const LookupOptions& lookup_options,
                     Deadline deadline) {
  Findings found = co_await Find(context, keys, lookup_options, deadline);
  std::vector<BlockPath> paths;
  AddPrefixPaths(found.routes->full, keys.full, paths);
  if (keys.windowed) AddPrefixPaths(found.routes->windowed, *keys.windowed, paths);
  if (const uint32_t length = found.longest(); lookup_options.pin && length > found.by_rows()) {
    paths.push_back(ObjectKey::Of(StateKey(keys.full, context.state_format, length)).path());
  }
  const LookupFanout fanout = co_await LookupFanout::Take(*context.router, paths, lookup_options, deadline);
  const Status claimed = fanout.AnyError();
  if (!claimed.ok() && lookup_options.pin) {
    Routes routes = *found.routes;
    routes.any_failure = claimed;
    found.routes = std::make_shared<const Routes>(std::move(routes));
  }
  co_return found;
}

Task<Findings> ClaimWithExtensions(const PipelineContext& context, const PromptKeys& keys,
                                   const LookupOptions& lookup_options, Deadline deadline) {
  Findings found = co_await Claim(context, keys, lookup_options, deadline);
  for (const auto& extension : context.extensions)
    co_await extension->AfterClaim(context, keys, lookup_options, deadline, found);
  co_return found;
}

// A prompt that is cut inside a link ends in a short one, which may lie in another placement range than the longer
// prompt's.
bool LeadsTo(const Findings& found, const PromptKeys& keys) {
  if (!found.routes) return false;
  const uint32_t size = keys.full.size();
  return size % kLinkTokens == 0 || std::max(found.routes->full.prefix, found.routes->windowed.prefix) <= size;
}

Status ReasonForPrefix(uint32_t prefix, const KeyChain& keys, const Status& error) {
  if (prefix == keys.size()) return {};
  return error.ok() ? Error(Code::kNotFound, "nothing is stored past token ", prefix) : error;
}

}  // namespace kvtrie
