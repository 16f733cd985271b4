#include "client/write/object_write.h"

#include "client/write/put_pipeline.h"
#include "common/frame/object_frame.h"

namespace kvtrie {
namespace {

// After kNotFound, only another lookup tells whether another writer was first, or the write was lost.
constexpr int kObjectAttempts = 3;

// Leaves the objects that no replica has, with their targets. Returns why one of the others could not be looked up.
Task<Status> KeepMissing(const PipelineContext& context, std::vector<SegmentWrite>& objects,
                         const LookupOptions& lookup_options, Deadline deadline) {
  std::vector<BlockPath> paths(objects.size());
  std::ranges::transform(objects, paths.begin(), [](const SegmentWrite& object) { return object.key.path; });
  const LookupFanout fanout = co_await LookupFanout::Take(*context.router, paths, lookup_options, deadline);
  Status unreachable;
  Repairs repairs;
  for (size_t index = 0; index < objects.size(); ++index) {
    if (unreachable.ok()) unreachable = fanout.ErrorAt(index);
    // One that some replica has is left to a repair, since the first write stands.
    const PlacementRange placement = fanout.PlacementRangeAt(index, paths[index]);
    objects[index].targets.clear();
    if (placement.range.size() == 0) objects[index].AddressTo(placement, 0);
    if (placement.needs_repair()) repairs.AddFromHolder(placement, paths[index]);
  }
  Count(*context.counters->repairs, repairs.Send());
  std::erase_if(objects, [](const SegmentWrite& object) { return object.targets.empty(); });
  co_return unreachable;
}

}  // namespace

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

Task<Outcome> WriteObjects(const PipelineContext& context, std::vector<SegmentWrite> objects, SaltTag salt_tag,
                           const LookupOptions& lookup_options, Deadline deadline, ByteBudget* budget) {
  Outcome outcome;
  for (int attempt = 1; attempt <= kObjectAttempts; ++attempt) {
    const Status unreachable = co_await KeepMissing(context, objects, lookup_options, deadline);
    const Outcome sent =
        co_await SendWithoutKv(context, objects, TermsOf(context, lookup_options.ttl, salt_tag), deadline, budget);
    outcome.bytes += sent.bytes;
    const bool changed = sent.reason.code() == Code::kNotFound;
    outcome.reason = sent.reason.ok() || (changed && !unreachable.ok()) ? unreachable : sent.reason;
    if (outcome.reason.code() != Code::kNotFound) break;
  }
  co_return outcome;
}

}  // namespace kvtrie
