#include "client/extensions/near_duplicates/similarity_record.h"

#include <set>

#include "client/extensions/near_duplicates/address.h"
#include "client/write/object_write.h"
#include "common/keys/sha256.h"
#include "kernels/codecs/payload.h"

namespace kvtrie::near {
namespace {

constexpr uint8_t kSimilarityRecordVersion = 1;

Link NameOf(ByteSpan record) { return FieldReader(Sha256().Add(record).Finish()).Read<Link>(); }

}  // namespace

Result<SimilarityRecord> SimilarityRecord::Parse(ByteSpan bytes, const Link& name) {
  if (NameOf(bytes) != name) return Damaged("the similarity record does not have the hash that it is named by");
  FieldReader reader(bytes);
  KVTRIE_RETURN_IF_ERROR(ReadVersion(reader, "similarity record", kSimilarityRecordVersion));
  SimilarityRecord record = {reader.Read<Digest>(), reader.Read<Link>(), reader.Read<Link>(),
                             reader.ReadArray<uint8_t>(ReadVarint(reader)), ReadVarint(reader)};
  while (!reader.overran() && !reader.rest().empty()) record.ids.push_back(ReadVarint(reader));
  if (reader.overran() || !record.range().IsSegment())
    return Damaged("the similarity record does not describe a segment");
  KVTRIE_RETURN_IF_ERROR(PathOf(record.address).status());
  return record;
}

BlockPath SimilarityRecordPath(const Link& name) { return MinHashPath(name, name); }

BlockPath MinHashPath(const Link& min_hash, const Link& name) { return ObjectKey{min_hash, name}.path(); }

BlockPath SimilarityRecordsAt(const Link& min_hash) { return ObjectKey::ListingOf(min_hash); }

std::vector<SegmentWrite> PackSimilarityRecord(const KeyChain& keys, const SegmentKey& segment) {
  const Bytes address = AddressOf(segment);
  Bytes record = {kSimilarityRecordVersion};
  AppendField(record, segment.profile.value_or(Digest()));
  AppendField(record, segment.parent);
  AppendField(record, segment.own_links().back());
  AppendVarint(record, address.size());
  AppendBytes(record, address);
  AppendVarint(record, segment.begin);
  for (const Token id : keys.tokens().subspan(segment.begin, segment.range().size())) AppendVarint(record, id);

  const Link name = NameOf(record);
  std::vector<SegmentWrite> segment_writes = {PackBareObject({name, name}, std::move(record))};
  std::set<Link> posted;
  for (const MinHashKey& min_hash : MinHashesToPost(keys, segment.range())) {
    // No reader fetches this frame. It repeats what the keys say, so that those bytes count as sent.
    Bytes frame(min_hash.key.begin(), min_hash.key.end());
    AppendField(frame, name);
    if (posted.insert(min_hash.key).second)
      segment_writes.push_back(PackBareObject({min_hash.key, name}, std::move(frame)));
  }
  return segment_writes;
}

}  // namespace kvtrie::near
