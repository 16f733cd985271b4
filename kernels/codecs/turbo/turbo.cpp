#include "kernels/codecs/turbo/turbo.h"

#include <algorithm>
#include <cmath>

#include "kernels/codecs/codec_info.h"
#include "kernels/codecs/payload.h"
#include "kernels/codecs/turbo/turbo_chunk.h"

namespace kvtrie {
namespace turbo {
namespace {

// A slice's tokens before `end`: those that are stored as they are, and those that are quantised.
struct SplitRows {
  SplitRows(const KvSlice& slice, uint32_t end)
      : SplitRows(slice, std::clamp(kExactTokens, slice.range.begin, end), end) {}
  SplitRows(const KvSlice& slice, uint32_t middle, uint32_t end)
      : exact(*slice.geometry, *slice.view, slice.part, {slice.range.begin, middle}),
        coded(*slice.geometry, *slice.view, slice.part, {middle, end}) {}

  KvRows exact;
  KvRows coded;
};

size_t TotalBytes(const ChunkCoder& coder, const KvRows& kv) {
  size_t bytes = 0;
  for (const HeadSlot& slot : kv.slots()) bytes += coder.ChunkBytes(slot);
  return bytes;
}

bool IsFinite(const Backend& backend, const KvRows& kv) {
  std::vector<float> values;
  for (const HeadSlot& slot : kv.slots()) {
    values.resize(size_t{kv.rows()} * slot.dim);
    backend.LoadSlot(kv, slot, 0, {values.data(), kv.rows(), slot.dim, slot.dim});
    if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) return false;
  }
  return true;
}

}  // namespace
}  // namespace turbo

std::vector<Part> TurboCodec::Parts(const Geometry& geometry) const { return StreamingParts(geometry); }

Status TurboCodec::Encode(const KvSlice& slice, Bytes& out) const {
  const turbo::SplitRows rows(slice, slice.range.end);
  if (!turbo::IsFinite(*backend_, rows.exact)) return Invalid("the KV holds a value that is not finite");
  turbo::ChunkCoder coder(*backend_, widths_, rows.coded, rows.coded.rows());
  const size_t start = out.size();
  AppendField(out, turbo::kPayloadVersion);
  AppendField(out, rows.coded.dtype());
  AppendField(out, widths_);
  rows.exact.AppendTo(out);
  size_t offset = out.size();
  const size_t end = offset + turbo::TotalBytes(coder, rows.coded);
  out.reserve(end + kSealBytes);
  out.resize(end);
  for (const HeadSlot& slot : rows.coded.slots()) {
    if (!coder.Encode(slot, out.data() + offset)) {
      out.resize(start);
      return Invalid("the KV holds a vector whose length is not finite");
    }
    offset += coder.ChunkBytes(slot);
  }
  return {};
}

Status TurboCodec::Decode(ByteSpan payload, const KvSlice& slice, uint32_t stop) const {
  const turbo::SplitRows rows(slice, stop);
  FieldReader reader(payload);
  KVTRIE_RETURN_IF_ERROR(ReadVersion(reader, "turbo", turbo::kPayloadVersion));
  if (reader.Read<DType>() != rows.coded.dtype()) return Damaged("the turbo payload does not have the model's dtype");
  if (const auto widths = reader.Read<TurboWidths>(); widths != widths_) {
    return Damaged("the turbo payload has ", int{widths.keys}, " bits for keys and ", int{widths.values},
                   " for values, not ", int{widths_.keys}, " and ", int{widths_.values});
  }
  const uint32_t exact_rows = std::clamp(turbo::kExactTokens, slice.range.begin, slice.range.end) - slice.range.begin;
  const ByteSpan exact = reader.Take(exact_rows * rows.exact.row_bytes());
  turbo::ChunkCoder coder(*backend_, widths_, rows.coded, slice.range.size() - exact_rows);
  if (reader.overran() || reader.rest().size() != turbo::TotalBytes(coder, rows.coded)) {
    return Damaged("the turbo payload does not have the model's shape");
  }
  FieldReader checker = reader;
  for (const HeadSlot& slot : rows.coded.slots()) {
    if (!coder.IsSound(slot, checker.Take(coder.ChunkBytes(slot)).data())) {
      return Damaged("the turbo payload has a scale or padding that no writer gives");
    }
  }

  rows.exact.Unpack(exact.data(), exact_rows);
  for (const HeadSlot& slot : rows.coded.slots()) coder.Decode(reader.Take(coder.ChunkBytes(slot)).data(), slot);
  return {};
}

CodecInfo TurboCodecInfo() {
  return {.id = CodecId::kTurbo,
          .name = "turbo",
          .lossy = true,
          .own_keys = true,
          .make = [](const CodecSpec& spec, const Backend& backend) -> std::shared_ptr<const Codec> {
            return std::make_shared<const TurboCodec>(backend, spec.widths);
          }};
}

}  // namespace kvtrie
