#include "client/api/descriptions.h"

#include <set>

#include "client/api/checks.h"
#include "client/read/object_read.h"
#include "client/write/object_write.h"
#include "common/keys/sha256.h"

namespace kvtrie {
namespace {

Link FirstHalf(const Digest& digest) { return FieldReader(digest).Read<Link>(); }

Link GroupOfDescriptions(const std::string& name) {
  return FirstHalf(Sha256().Add(AsBytes("kvtrie descriptions 1")).Add(AsBytes(name)).Finish());
}

}  // namespace

Status StoreDescription(const PipelineContext& context, const std::string& name, ByteSpan bytes,
                        std::chrono::milliseconds ttl, Deadline deadline) {
  KVTRIE_RETURN_IF_ERROR(CheckObject(bytes, ttl));
  // It is no KV of the model, so it must not make that look stored.
  PipelineContext unlabelled = context;
  unlabelled.label.Clear();
  unlabelled.label.set_name(kDescriptionsLabel);
  const Link group = GroupOfDescriptions(name);
  const ObjectKey key = {group, FirstHalf(Sha256().Add(group).Add(bytes).Finish())};
  std::vector<SegmentWrite> objects;
  objects.push_back(PackObject(key, bytes));
  const LookupOptions options = {.purpose = v1::LookupRequest::PURPOSE_WRITE, .ttl = ttl};
  const Outcome stored = SyncWait(WriteObjects(unlabelled, std::move(objects), TagOfSalt(""), options, deadline));
  KVTRIE_RETURN_IF_ERROR(stored.reason);

  // Where a node has no room for this, the next renewal makes up for an eviction.
  v1::Retention retention;
  retention.set_name(LinkHash()(key.name));
  retention.set_milliseconds(static_cast<uint64_t>(ttl.count()));
  retention.set_own_from(UINT32_MAX);
  const LookupOptions retaining = {
      .purpose = v1::LookupRequest::PURPOSE_PIN, .pin = retention.name(), .retention = &retention};
  SyncWait(LookupFanout::Take(*context.router, std::array{key.path()}, retaining, deadline));
  return {};
}

Result<std::vector<Bytes>> LoadDescriptions(const PipelineContext& context, const std::string& name,
                                            Deadline deadline) {
  const Link group = GroupOfDescriptions(name);
  const LookupOptions peek = {.purpose = v1::LookupRequest::PURPOSE_PEEK};
  std::vector<BlockPath> paths = {ObjectKey::ListingOf(group)};
  const LookupFanout listing = SyncWait(LookupFanout::Take(*context.router, paths, peek, deadline));
  KVTRIE_RETURN_IF_ERROR(listing.ErrorAt(0));
  std::set<Link> names;
  for (const LookupFanout::ReplicaResult& replica_result : listing.ReplicaResultsOf(0)) {
    if (const BlockMatch* const match = listing.MatchOf(replica_result)) {
      for (const ShortLink& link : match->short_links) names.insert(link.link);
    }
  }
  paths.clear();
  for (const Link& one : names) paths.push_back(ObjectKey{group, one}.path());
  const LookupFanout holders = SyncWait(LookupFanout::Take(*context.router, paths, peek, deadline));
  std::vector<Bytes> descriptions;
  for (size_t index = 0; const Link& one : names) {
    KVTRIE_RETURN_IF_ERROR(holders.ErrorAt(index));
    const PlacementRange placement = holders.PlacementRangeAt(index, paths[index]);
    ++index;
    if (placement.range.size() == 0) continue;
    Outcome read = SyncWait(ReadObject(context, {group, one}, placement, false, deadline));
    if (!read.state.empty()) {
      descriptions.push_back(std::move(read.state));
    } else if (read.reason.code() != Code::kNotFound) {
      return read.reason;
    }
  }
  return descriptions;
}

}  // namespace kvtrie
