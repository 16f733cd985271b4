#include "client/extensions/near_duplicates/similarity_record.h"

#include <set>

#include "client/extensions/near_duplicates/address.h"
#include "common/keys/sha256.h"
#include "kernels/codecs/payload.h"

namespace kvtrie::near {
namespace {

constexpr uint8_t kSimilarityRecordVersion = 1;

Link NameOf(ByteSpan record) { return FieldReader(Sha256().Add(record).Finish()).Read<Link>(); }

SegmentWrite NoteAt(const BlockPath& path, Bytes bytes) {
  constexpr Part kWhole = {0, 1, 0, 1};
  return {.key = {.path = path, .parent = path.anchor, .whole = kWhole},
          .pieces = {{kWhole, kWhole, bytes.size()}},
          .encode = [kept = std::move(bytes)](const SegmentWrite::Piece& /*piece*/) { return Result<Bytes>(kept); },
          .only_copies = true};
}

}  // namespace

Result<SimilarityRecord> SimilarityRecord::Parse(ByteSpan bytes, const Link& name) {
  if (NameOf(bytes) != name) return Damaged("the card does not have the hash that it is named by");
  FieldReader reader(bytes);
  KVTRIE_RETURN_IF_ERROR(ReadVersion(reader, "card", kSimilarityRecordVersion));
  SimilarityRecord record = {reader.Read<Digest>(), reader.Read<Link>(), reader.Read<Link>(),
                             reader.ReadArray<uint8_t>(ReadVarint(reader)), ReadVarint(reader)};
  while (!reader.overran() && !reader.rest().empty()) record.ids.push_back(ReadVarint(reader));
  if (reader.overran() || !record.range().IsSegment()) return Damaged("the card does not describe a segment");
  KVTRIE_RETURN_IF_ERROR(PathOf(record.address).status());
  return record;
}

BlockPath SimilarityRecordPath(const Link& name) { return MinHashPath(name, name); }

BlockPath MinHashPath(const Link& anchor, const Link& name) { return {{0, 1}, anchor, anchor, {name}}; }

BlockPath SimilarityRecordsAt(const Link& anchor) { return {{0, 0}, anchor, anchor}; }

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
  std::vector<SegmentWrite> segment_writes = {NoteAt(SimilarityRecordPath(name), std::move(record))};
  std::set<Link> posted;
  for (const MinHashKey& anchor : MinHashesToPost(keys, segment.range())) {
    // No reader fetches this frame. It repeats what the keys say, so that those bytes count as sent.
    Bytes frame(anchor.key.begin(), anchor.key.end());
    AppendField(frame, name);
    if (posted.insert(anchor.key).second)
      segment_writes.push_back(NoteAt(MinHashPath(anchor.key, name), std::move(frame)));
  }
  return segment_writes;
}

}  // namespace kvtrie::near
