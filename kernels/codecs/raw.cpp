#include "kernels/codecs/raw.h"

#include "kernels/backend/kv_rows.h"

namespace kvtrie {
namespace {

constexpr uint8_t kPayloadVersion = 1;

// Small enough that frames stream through the caches, and that packing overlaps sending.
constexpr uint64_t kPartBytes = kMiB;

}  // namespace

std::vector<Part> RawCodec::Parts(const Geometry& geometry) const {
  std::vector<Part> parts;
  const uint64_t widest = kPartBytes / ElementBytes(geometry.dtype) / kBlockTokens;
  for (uint32_t layer = 0; layer < geometry.layers.size(); ++layer) {
    if (parts.empty() || geometry.Width(parts.back().layer_begin, layer + 1) > widest)
      parts.push_back(geometry.Layers(layer, layer));
    ++parts.back().layer_end;
  }
  return parts;
}

Status RawCodec::Encode(const KvSlice& slice, Bytes& out) const {
  const KvRows kv(*slice.geometry, *slice.view, slice.part, slice.range);
  AppendField(out, kPayloadVersion);
  AppendField(out, kv.dtype());
  kv.AppendTo(out);
  return {};
}

Status RawCodec::Decode(ByteSpan payload, const KvSlice& slice, uint32_t stop) const {
  const KvRows kv(*slice.geometry, *slice.view, slice.part, {slice.range.begin, stop});
  FieldReader reader(payload);
  if (const int version = reader.Read<uint8_t>(); version != kPayloadVersion) {
    return Damaged("the raw payload is of format ", version, ", and this release reads format ", int{kPayloadVersion});
  }
  if (reader.Read<DType>() != kv.dtype() || reader.overran() ||
      reader.rest().size() != kv.row_bytes() * slice.range.size()) {
    return Damaged("the raw payload does not have the model's shape and dtype");
  }
  kv.Unpack(reader.rest().data(), slice.range.size());
  return {};
}

}  // namespace kvtrie
