#include "kernels/codecs/raw/raw.h"

#include "kernels/backends/kv_rows.h"
#include "kernels/codecs/codec_info.h"
#include "kernels/codecs/payload.h"
#include "kernels/format/raw.h"

namespace kvtrie {

std::vector<Part> RawCodec::Parts(const Geometry& geometry) const { return StreamingParts(geometry); }

Status RawCodec::Encode(const KvSlice& slice, Bytes& out) const {
  const KvRows kv(*slice.geometry, *slice.view, slice.part, slice.range);
  AppendField(out, raw::kPayloadVersion);
  AppendField(out, kv.dtype());
  kv.AppendTo(out);
  return {};
}

Status RawCodec::Decode(ByteSpan payload, const KvSlice& slice, uint32_t stop) const {
  const KvRows kv(*slice.geometry, *slice.view, slice.part, {slice.range.begin, stop});
  FieldReader reader(payload);
  KVTRIE_RETURN_IF_ERROR(ReadVersion(reader, "raw", raw::kPayloadVersion));
  if (reader.Read<DType>() != kv.dtype() || reader.overran() ||
      reader.rest().size() != kv.row_bytes() * slice.range.size()) {
    return Damaged("the raw payload does not have the model's shape and dtype");
  }
  kv.Unpack(reader.rest().data(), slice.range.size());
  return {};
}

CodecInfo RawCodecInfo() {
  return {.id = CodecId::kRaw,
          .name = "raw",
          .only_copies = true,
          .fallback = CodecId::kRaw,
          .make = [](const CodecSpec& /*spec*/, const Backend& /*backend*/) -> std::shared_ptr<const Codec> {
            return std::make_shared<const RawCodec>();
          }};
}

}  // namespace kvtrie
