#include "client/lookup/block_locations.h"

#include <utility>

#include "common/rpc/wire.h"

namespace kvtrie {

void Repairs::Add(const SharedNode& source, const BlockPath& path) {
  v1::Paths& paths = *requests_[source].mutable_paths();
  if (std::cmp_less(paths.bounds_size() / 2, kMaxPaths)) AddToWire(path, paths);
}

void Repairs::AddFromHolder(const PlacementRange& placement, const BlockPath& path) {
  const auto source =
      std::ranges::find_if(placement.replicas, [&placement](const Replica& one) { return placement.HeldBy(one); });
  if (source != placement.replicas.end()) Add(source->node, path);
}

size_t Repairs::Send() {
  size_t placements = 0;
  for (const auto& [source, request] : std::exchange(requests_, {})) {
    source->Tell<v1::RepairResponse>(request);
    placements += static_cast<size_t>(request.paths().bounds_size() / 2);
  }
  return placements;
}

}  // namespace kvtrie
