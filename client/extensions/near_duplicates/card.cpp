#include "client/extensions/near_duplicates/card.h"

#include <set>

#include "client/extensions/near_duplicates/address.h"
#include "common/keys/sha256.h"
#include "kernels/codecs/payload.h"

namespace kvtrie::near {
namespace {

constexpr uint8_t kCardVersion = 1;

Link NameOf(ByteSpan card) { return FieldReader(Sha256().Add(card).Finish()).Read<Link>(); }

Parcel NoteAt(const BlockPath& path, Bytes bytes) {
  constexpr Part kWhole = {0, 1, 0, 1};
  return {.key = {.path = path, .parent = path.anchor, .whole = kWhole},
          .pieces = {{kWhole, kWhole, bytes.size()}},
          .encode = [kept = std::move(bytes)](const Parcel::Piece& /*piece*/) { return Result<Bytes>(kept); },
          .only_copies = true};
}

}  // namespace

Result<Card> Card::Parse(ByteSpan bytes, const Link& name) {
  if (NameOf(bytes) != name) return Damaged("the card does not have the hash that it is named by");
  FieldReader reader(bytes);
  KVTRIE_RETURN_IF_ERROR(ReadVersion(reader, "card", kCardVersion));
  Card card = {reader.Read<Digest>(), reader.Read<Link>(), reader.Read<Link>(),
               reader.ReadArray<uint8_t>(ReadVarint(reader)), ReadVarint(reader)};
  while (!reader.overran() && !reader.rest().empty()) card.ids.push_back(ReadVarint(reader));
  if (reader.overran() || !card.range().IsSegment()) return Damaged("the card does not describe a segment");
  KVTRIE_RETURN_IF_ERROR(PathOf(card.address).status());
  return card;
}

BlockPath CardPath(const Link& name) { return AnchorPath(name, name); }

BlockPath AnchorPath(const Link& anchor, const Link& name) { return {{0, 1}, anchor, anchor, {name}}; }

BlockPath CardsAt(const Link& anchor) { return {{0, 0}, anchor, anchor}; }

std::vector<Parcel> PackCard(const KeyChain& keys, const SegmentKey& segment) {
  const Bytes address = AddressOf(segment);
  Bytes card = {kCardVersion};
  AppendField(card, segment.profile.value_or(Digest()));
  AppendField(card, segment.parent);
  AppendField(card, segment.own_links().back());
  AppendVarint(card, address.size());
  AppendBytes(card, address);
  AppendVarint(card, segment.begin);
  for (const Token id : keys.tokens().subspan(segment.begin, segment.range().size())) AppendVarint(card, id);

  const Link name = NameOf(card);
  std::vector<Parcel> parcels = {NoteAt(CardPath(name), std::move(card))};
  std::set<Link> posted;
  for (const Anchor& anchor : AnchorsToPost(keys, segment.range())) {
    // No reader fetches this frame. It repeats what the keys say, so that those bytes count as sent.
    Bytes frame(anchor.key.begin(), anchor.key.end());
    AppendField(frame, name);
    if (posted.insert(anchor.key).second) parcels.push_back(NoteAt(AnchorPath(anchor.key, name), std::move(frame)));
  }
  return parcels;
}

}  // namespace kvtrie::near
