#include "client/write/object_write.h"

#include "client/write/put_pipeline.h"
#include "common/frame/object_frame.h"

namespace kvtrie {

SegmentWrite PackObject(const ObjectKey& key, ByteSpan object) {
  const auto pieces = static_cast<uint32_t>((object.size() + kObjectPieceBytes - 1) / kObjectPieceBytes);
  SegmentWrite segment_write = {.key = key.EntryOf(pieces), .expected_bytes = object.size()};
  for (uint32_t piece = 0; piece < pieces; ++piece) {
    segment_write.pieces.push_back({ObjectKey::PartOf(piece), Readiness::kState,
                                    std::min(object.size(), kObjectPieceBytes),
                                    [=] { return ObjectFrame(key, object, piece); }});
  }
  return segment_write;
}

SegmentWrite PackBareObject(const ObjectKey& key, Bytes object) {
  SegmentWrite segment_write = {.key = key.EntryOf(1), .expected_bytes = object.size()};
  segment_write.pieces.push_back({ObjectKey::PartOf(0), Readiness::kState, segment_write.expected_bytes,
                                  [kept = std::move(object)] { return kept; }});
  return segment_write;
}

Task<Outcome> WriteObjects(const PipelineContext& context, std::vector<SegmentWrite> objects,
                           const LookupOptions& lookup_options, Deadline deadline, ByteBudget* budget) {
  std::vector<BlockPath> paths(objects.size());
  std::ranges::transform(objects, paths.begin(), [](const SegmentWrite& object) { return object.key.path; });
  const LookupFanout fanout = co_await LookupFanout::Take(*context.router, paths, lookup_options, deadline);
  Status unreachable;
  for (size_t index = 0; index < objects.size(); ++index) {
    if (unreachable.ok()) unreachable = fanout.ErrorAt(index);
    // One that some replica has is left to a repair, since the first write stands.
    const PlacementRange placement = fanout.PlacementRangeAt(index, paths[index]);
    if (placement.range.size() == 0) objects[index].AddressTo(placement, 0);
    if (!placement.needs_repair()) continue;
    Repairs repairs;
    repairs.AddFromHolder(placement, paths[index]);
    Count(*context.counters->repairs, repairs.Send());
  }
  std::erase_if(objects, [](const SegmentWrite& object) { return object.targets.empty(); });
  Outcome outcome = co_await SendWithoutKv(context, objects, lookup_options.ttl, deadline, budget);
  // Another writer was first.
  if (outcome.reason.code() == Code::kNotFound || outcome.reason.ok()) outcome.reason = unreachable;
  co_return outcome;
}

}  // namespace kvtrie
