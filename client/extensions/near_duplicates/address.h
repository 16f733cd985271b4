// How a segment of another prompt is named, so that it can be fetched without that prompt.
#pragma once

#include "common/base/result.h"
#include "common/base/varint.h"
#include "common/keys/segment_key.h"

namespace kvtrie::near {

// A node sends whole frames, so a path need go no further than a segment's first link.
inline Bytes AddressOf(const SegmentKey& segment) {
  const TokenRange range = {segment.path.range.begin, segment.range().LinkEnd(0)};
  Bytes address;
  AppendVarint(address, range.begin);
  AppendVarint(address, range.size());
  AppendField(address, segment.path.placement_key);
  AppendBytes(address, BytesOf(segment.path.links().first(range.links())));
  return address;
}

// Its anchor is left as zeros, which neither a fetch nor the end of a match depends on.
inline Result<BlockPath> PathOf(ByteSpan address) {
  FieldReader reader(address);
  const uint32_t begin = ReadVarint(reader);
  BlockPath path = {{begin, begin + ReadVarint(reader)}, reader.Read<Link>()};
  const bool sound = begin % kLinkTokens == 0 && path.range.IsSegment();
  for (uint32_t index = 0; sound && index < path.range.links(); ++index) path.slots.at(index) = reader.Read<Link>();
  if (!sound || reader.overran() || !reader.rest().empty()) return Damaged("the address of a base is malformed");
  return path;
}

}  // namespace kvtrie::near
