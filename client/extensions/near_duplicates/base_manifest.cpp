#include "client/extensions/near_duplicates/base_manifest.h"

#include <map>

#include "client/extensions/near_duplicates/address.h"
#include "client/extensions/near_duplicates/gather.h"
#include "common/frame/checksum.h"
#include "common/frame/frame.h"
#include "common/rpc/wire.h"

namespace kvtrie::near {
namespace {

constexpr std::string_view kBaseManifestMagic = "KVTT";
constexpr uint8_t kBaseManifestVersion = 1;

// As one node holds it.
struct BaseManifest {
  SharedNode node;
  uint64_t segment_id = 0;
  uint32_t end = 0;              // Of what the prompt has of its segment.
  std::vector<Bytes> addresses;  // None if it is damaged.
};

struct BaseManifests {
  std::vector<BaseManifest> found;
  Status error;
};

std::vector<Bytes> UnpackBaseManifest(ByteSpan frame) {
  if (!IsBaseManifest(frame) || !CheckSeal(frame).ok()) return {};
  FieldReader reader(frame.first(frame.size() - sizeof(Checksum)));
  reader.Take(kBaseManifestMagic.size());
  if (reader.Read<uint8_t>() != kBaseManifestVersion) return {};
  std::vector<Bytes> addresses;
  while (!reader.rest().empty()) {
    if (!PathOf(addresses.emplace_back(reader.ReadArray<uint8_t>(ReadVarint(reader)))).ok()) return {};
  }
  return addresses;
}

BaseManifests FetchBaseManifests(const SharedNode& node, std::span<const BlockPath> paths, const Part& part,
                                 Deadline deadline) {
  BaseManifests manifests;
  const Transport::FrameSink keep = {[&](FetchedFrame& frame) -> Task<Status> {
    manifests.found.push_back({node, frame.segment_id, frame.matched_end, UnpackBaseManifest(frame.bytes.span)});
    co_return Status();
  }};
  for (size_t first = 0; first < paths.size() && manifests.error.ok(); first += kMaxPaths) {
    v1::FetchRequest request;
    ToWire(part, *request.add_share());
    for (const BlockPath& path : paths.subspan(first, std::min(kMaxPaths, paths.size() - first)))
      AddToWire(path, *request.mutable_paths());
    manifests.error = SyncWait(node->transport().Fetch(request, keep, deadline, {}));
  }
  return manifests;
}

// From every replica, since each has its own ids, and may have been written by another client.
void AddBaseManifests(const PipelineContext& context, const CacheGroup& cache_group, const BlockLocations& locations,
                      Deadline deadline, BaseManifests& manifests) {
  std::map<SharedNode, std::vector<BlockPath>> paths;
  for (const PlacementRange& placement : locations.placements) {
    for (const Replica& replica : placement.replicas) {
      const uint32_t end = std::min({replica.end, placement.range.end, cache_group.keys->size()});
      if (end > placement.range.begin) paths[replica.node].push_back(placement.PathTo(*cache_group.keys, end));
    }
  }
  const Part part = PartOfBaseManifest(cache_group.InSegment(cache_group.layers));
  const Deadline until = std::min(deadline, After(context.router->lookup_timeout()));
  std::vector<std::future<BaseManifests>> fetches;
  fetches.reserve(paths.size());
  for (auto& held : paths) {
    fetches.push_back(std::async(std::launch::async, [asked = std::move(held), part, until] {
      return FetchBaseManifests(asked.first, asked.second, part, until);
    }));
  }
  for (std::future<BaseManifests>& fetch : fetches) {
    const BaseManifests fetched = fetch.get();
    manifests.found.insert(manifests.found.end(), fetched.found.begin(), fetched.found.end());
    // A caller that may only write still pins, though not the bases.
    if (manifests.error.ok() && fetched.error.code() != Code::kDenied) manifests.error = fetched.error;
  }
}

void DropTied(const PipelineContext& context, std::span<const BaseManifest> manifests, Deadline deadline) {
  const Deadline until = std::min(deadline, After(context.router->lookup_timeout()));
  std::vector<std::future<Result<v1::ReportDamageResponse>>> answers;
  answers.reserve(manifests.size());
  for (const BaseManifest& manifest : manifests) {
    v1::ReportDamageRequest report;
    report.set_segment_id(manifest.segment_id);
    report.set_orphaned(!manifest.addresses.empty());
    answers.push_back(manifest.node->channel().Ask<v1::ReportDamageResponse>(report, until));
  }
  for (const auto& answer : answers) answer.wait();
  Count(*context.counters->orphans, manifests.size());
}

// Leaves only the base manifests that have lost a base. It peeks first, since a writer's lookup passes over earlier
// owners.
void ClaimBases(const PipelineContext& context, const LookupOptions& lookup_options, Deadline deadline,
                BaseManifests& manifests) {
  std::map<Bytes, size_t> places;
  std::vector<BlockPath> paths;
  for (const BaseManifest& manifest : manifests.found) {
    for (const Bytes& address : manifest.addresses) {
      if (places.try_emplace(address, paths.size()).second) paths.push_back(*PathOf(address));
    }
  }
  const LookupFanout fanout = SyncWait(LookupFanout::Take(*context.router, paths, Peek(), deadline));
  const auto is_lost = [&](const Bytes& address) {
    const size_t place = places.at(address);
    return PresenceOf(fanout.PlacementRangeAt(place, paths[place]), paths[place]).code() == Code::kNotFound;
  };
  std::erase_if(manifests.found, [&](const BaseManifest& manifest) {
    return !manifest.addresses.empty() && std::ranges::none_of(manifest.addresses, is_lost);
  });
  const Status claimed = SyncWait(LookupFanout::Take(*context.router, paths, lookup_options, deadline)).AnyError();
  if (manifests.error.ok()) manifests.error = claimed;
}

}  // namespace

Bytes PackBaseManifest(const std::set<Bytes>& addresses) {
  Bytes frame(kBaseManifestMagic.begin(), kBaseManifestMagic.end());
  AppendField(frame, kBaseManifestVersion);
  for (const Bytes& address : addresses) {
    AppendVarint(frame, address.size());
    AppendBytes(frame, address);
  }
  SealFrame(frame);
  return frame;
}

bool IsBaseManifest(ByteSpan frame) { return AsText(frame).starts_with(kBaseManifestMagic); }

void ClaimBasesOf(const PipelineContext& context, const PromptKeys& keys, const LookupOptions& lookup_options,
                  Deadline deadline, Findings& found) {
  BaseManifests manifests;
  AddBaseManifests(context, CacheGroup::Full(keys, *context.geometry), found.routes->full, deadline, manifests);
  if (keys.windowed)
    AddBaseManifests(context, CacheGroup::Windowed(*keys.windowed, *context.geometry), found.routes->windowed, deadline,
                     manifests);
  ClaimBases(context, lookup_options, deadline, manifests);
  if (!manifests.found.empty()) {
    DropTied(context, manifests.found, deadline);
    found = SyncWait(Claim(context, keys, lookup_options, deadline));
  }
  if (manifests.error.ok()) return;
  Routes routes = *found.routes;
  routes.any_failure = manifests.error;
  found.routes = std::make_shared<const Routes>(std::move(routes));
}

void DropResidualsPast(const PipelineContext& context, const CacheGroup& cache_group, const BlockLocations& locations,
                       uint32_t end, Deadline deadline) {
  BaseManifests manifests;
  AddBaseManifests(context, cache_group, locations, deadline, manifests);
  std::erase_if(manifests.found, [end](const BaseManifest& manifest) { return manifest.end <= end; });
  DropTied(context, manifests.found, deadline);
}

}  // namespace kvtrie::near
