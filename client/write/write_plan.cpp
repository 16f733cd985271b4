#include "client/write/write_plan.h"

#include <algorithm>

#include "client/write/object_write.h"
#include "common/keys/state_key.h"

namespace kvtrie {
namespace {

constexpr uint32_t kBranchesBeforeSplit = 32;

uint32_t EndOfBlock(const KeyChain& keys, const PlacementRange& placement) {
  return keys.Block(placement.range.begin / kBlockTokens).end;
}

class Planner {
 public:
  Planner(const PipelineContext& context, const PromptWrite& write) : context_(&context), write_(&write) {}

  Status AddRows(const CacheGroup& cache_group, const BlockLocations& locations) {
    for (const PlacementRange& placement : locations.placements) {
      const uint32_t end = EndOfBlock(*cache_group.keys, placement);
      if (placement.split || placement.range.end == end) continue;
      KVTRIE_RETURN_IF_ERROR(placement.error);
      const uint32_t begin = BeginOf(placement);
      if (const uint32_t gap = write_->request->kv.FirstLeftOut(cache_group.layers, {begin, end}); gap < end)
        return Error(Code::kNotFound, "neither the cluster nor the view has token ", gap);
      // Tokens that came out of a lossy read are stored as they are, so that they gain no more error.
      const uint32_t fresh = std::clamp(write_->request->provenance.decoded_tokens, begin, end);
      AddSegment(cache_group, placement, {begin, fresh}, context_->fallback);
      AddSegment(cache_group, placement, {fresh, end}, *write_->encoder);
    }
    return {};
  }

  Status AddState(const PlacementRange& placement) {
    if (placement.range.size() > 0) return {};
    KVTRIE_RETURN_IF_ERROR(placement.error);
    const KeyChain& keys = write_->keys->full;
    const ObjectKey key = ObjectKey::Of(StateKey(keys, context_->state_format, keys.size()));
    segment_writes_.emplace_back(PackObject(key, write_->request->state)).AddressTo(placement, 0);
    return {};
  }

  std::vector<SegmentWrite> TakeSegmentWrites() { return std::move(segment_writes_); }

 private:
  // Ranks look at different moments, and must cut alike.
  [[nodiscard]] uint32_t BeginOf(const PlacementRange& placement) const {
    return context_->shard->whole() ? placement.range.end : placement.range.begin;
  }

  void AddSegment(const CacheGroup& cache_group, const PlacementRange& placement, TokenRange range,
                  const FrameEncoder& encoder) {
    if (range.size() == 0) return;
    const Geometry& geometry = *context_->geometry;
    SegmentWrite segment_write = {.key = {.path = placement.PathTo(*cache_group.keys, range.end),
                                          .begin = range.begin,
                                          .parent = cache_group.keys->At(range.begin),
                                          .whole = cache_group.InSegment(cache_group.layers),
                                          .profile = encoder.profile_hash()}};
    for (const Part& usual : cache_group.Clip(encoder.codec->Parts(geometry))) {
      for (const Part& own : write_->parts) {
        const Part part = usual.Overlap(own);
        if (part.area() > 0)
          segment_write.pieces.push_back({cache_group.InSegment(part), part, geometry.BytesOf(part, range.size())});
      }
    }
    if (segment_write.pieces.empty()) return;
    if (cache_group.keys == &write_->keys->full)
      segment_write.key.block_hashes = write_->keys->block_hashes.EndingIn(range);
    segment_write.rows_of = cache_group.keys;
    segment_write.order = {&encoder, cache_group.keys, range};
    segment_write.expected_bytes = context_->size_ratio->Expect(geometry.BytesOf(cache_group.layers, range.size()));
    segment_write.AddressTo(placement, BeginOf(placement), /*joint=*/!context_->shard->whole());
    segment_writes_.push_back(std::move(segment_write));
  }

  const PipelineContext* context_;
  const PromptWrite* write_;
  std::vector<SegmentWrite> segment_writes_;
};

void AddSplitMarkers(const KeyChain& keys, const BlockLocations& locations, std::vector<SegmentWrite>& split_markers) {
  for (const PlacementRange& placement : locations.placements) {
    const uint32_t fork = placement.range.end;
    if (placement.split || placement.branches < kBranchesBeforeSplit || placement.range.size() == 0 ||
        fork % kLinkTokens != 0 || fork == EndOfBlock(keys, placement)) {
      continue;
    }
    SegmentWrite& segment_write =
        split_markers.emplace_back(SegmentWrite{.key = SplitMarkerAt(placement.PathTo(keys, fork), fork)});
    segment_write.pieces = {{segment_write.key.whole, segment_write.key.whole, 1, [] { return Bytes(1); }}};
    segment_write.AddressTo(placement, fork);
  }
}

}  // namespace

WritePlan PlanWrite(const PipelineContext& context, const PromptWrite& write, const Findings& found) {
  const Geometry& geometry = *context.geometry;
  const PromptKeys& keys = *write.keys;
  const Routes& routes = *found.routes;
  Planner planner(context, write);
  Status unreachable = planner.AddRows(CacheGroup::Full(keys, geometry), routes.full);
  if (unreachable.ok() && found.windowed_rows < keys.full.size()) {
    unreachable = keys.windowed && write.request->state.empty()
                      ? planner.AddRows(CacheGroup::Windowed(*keys.windowed, geometry), routes.windowed)
                      : planner.AddState(routes.states.at(keys.full.size()));
  }
  return {planner.TakeSegmentWrites(), std::move(unreachable)};
}

std::vector<SegmentWrite> PlanSplitMarkers(const PromptKeys& keys, const Routes& routes) {
  std::vector<SegmentWrite> split_markers;
  AddSplitMarkers(keys.full, routes.full, split_markers);
  if (keys.windowed) AddSplitMarkers(*keys.windowed, routes.windowed, split_markers);
  return split_markers;
}

}  // namespace kvtrie
