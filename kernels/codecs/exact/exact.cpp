#include "kernels/codecs/exact/exact.h"

#include <algorithm>
#include <cstring>

#include "kernels/codecs/codec_info.h"
#include "kernels/codecs/exact/exact_chunk.h"
#include "kernels/codecs/payload.h"

namespace kvtrie {
namespace exact {
namespace {

// One slot's elements as runs: in the view itself where each row fills the widest vector, and otherwise in a copy.
class SlotRuns {
 public:
  explicit SlotRuns(const KvRows& kv) : kv_(&kv) {}

  void Find(const HeadSlot& slot) {
    slot_ = &slot;
    if (in_place()) {
      kv_->FindRuns(slot, runs_);
    } else {
      runs_ = {{Copy().data(), shape().count()}};
    }
  }

  [[nodiscard]] Lookahead lookahead() const { return {{}, runs_, ElementBytes(kv_->dtype())}; }

  // The chunk lasts until the next call.
  ByteSpan Encode(const ByteOps& ops, Lookahead next) {
    if (!in_place()) kv_->PackSlot(*slot_, Copy().data());
    const ByteSpan coded = EncodeChunk(ops, shape(), runs_, next);
    if (!coded.empty()) return coded;
    if (in_place()) kv_->PackSlot(*slot_, Copy().data());
    return Copy();
  }

  void Decode(const ByteOps& ops, const CheckedChunk& chunk) {
    if (!chunk.stored().empty()) {
      kv_->UnpackSlot(chunk.stored().data(), *slot_);
      return;
    }
    chunk.Decode(ops, runs_);
    if (!in_place()) kv_->UnpackSlot(Copy().data(), *slot_);
  }

 private:
  static constexpr uint32_t kWidestVector = 64;

  [[nodiscard]] bool in_place() const { return slot_->plane->dim_stride == 1 && slot_->dim >= kWidestVector; }
  [[nodiscard]] ChunkShape shape() const { return {kv_->dtype(), kv_->rows(), slot_->dim}; }
  std::span<uint8_t> Copy() { return {copy_.Shape(1, shape().raw_bytes()).data, shape().raw_bytes()}; }

  const KvRows* kv_;
  const HeadSlot* slot_ = nullptr;
  std::vector<ElementRun> runs_;
  MatrixBuffer<uint8_t> copy_;
};

// Gives up, returning false, as soon as they would be no shorter than the elements.
bool AppendChunks(const ByteOps& ops, const KvRows& kv, Bytes& out) {
  const std::span<const HeadSlot> slots = kv.slots();
  const size_t limit = out.size() + kv.rows() * kv.row_bytes();
  size_t size_field = out.size();
  out.resize(out.size() + slots.size() * sizeof(uint32_t));
  SlotRuns current(kv);
  SlotRuns next(kv);
  next.Find(slots.front());
  for (size_t index = 0; index < slots.size(); ++index) {
    std::swap(current, next);
    next.Find(slots[std::min(index + 1, slots.size() - 1)]);
    const ByteSpan chunk = current.Encode(ops, next.lookahead());
    if (out.size() + chunk.size() >= limit) return false;
    const auto size = static_cast<uint32_t>(chunk.size());
    std::memcpy(&out[size_field], &size, sizeof(size));
    size_field += sizeof(size);
    AppendBytes(out, chunk);
  }
  return true;
}

Status DecodeChunks(const ByteOps& ops, FieldReader reader, uint32_t stored_rows, const KvRows& kv) {
  FieldReader sizes(reader.Take(kv.slots().size() * sizeof(uint32_t)));
  std::vector<CheckedChunk> chunks;
  chunks.reserve(kv.slots().size());
  for (const HeadSlot& slot : kv.slots()) {
    const ByteSpan bytes = reader.Take(sizes.Read<uint32_t>());
    if (reader.overran()) return Damaged("the exact payload is cut short");
    const Result<CheckedChunk> chunk = CheckedChunk::Check(ops, {kv.dtype(), stored_rows, slot.dim}, bytes);
    KVTRIE_RETURN_IF_ERROR(chunk.status());
    chunks.push_back(*chunk);
  }
  if (!reader.rest().empty()) return Damaged("the exact payload does not end with its chunks");
  SlotRuns runs(kv);
  for (size_t index = 0; index < chunks.size() && kv.rows() > 0; ++index) {
    runs.Find(kv.slots()[index]);
    runs.Decode(ops, chunks[index]);
  }
  return {};
}

}  // namespace
}  // namespace exact

std::vector<Part> ExactCodec::Parts(const Geometry& geometry) const { return StreamingParts(geometry); }

Status ExactCodec::Encode(const KvSlice& slice, Bytes& out) const {
  const KvRows kv(*slice.geometry, *slice.view, slice.part, slice.range);
  AppendField(out, exact::kPayloadVersion);
  AppendField(out, kv.dtype());
  const size_t body = out.size();
  out.reserve(body + kv.rows() * kv.row_bytes() + kSealBytes);
  if (kv.rows() > 0 && kv.width() > 0 && exact::AppendChunks(*ops_, kv, out)) {
    out[body - 1] |= exact::kChunkedFlag;
  } else {
    out.resize(body);
    kv.AppendTo(out);
  }
  return {};
}

Status ExactCodec::Decode(ByteSpan payload, const KvSlice& slice, uint32_t stop) const {
  const KvRows kv(*slice.geometry, *slice.view, slice.part, {slice.range.begin, stop});
  FieldReader reader(payload);
  KVTRIE_RETURN_IF_ERROR(ReadVersion(reader, "exact", exact::kPayloadVersion));
  const auto form = reader.Read<uint8_t>();
  if (reader.overran() || static_cast<DType>(form & ~exact::kChunkedFlag) != kv.dtype()) {
    return Damaged("the exact payload does not have the model's dtype");
  }
  if ((form & exact::kChunkedFlag) != 0) return exact::DecodeChunks(*ops_, reader, slice.range.size(), kv);
  if (reader.rest().size() != kv.row_bytes() * slice.range.size()) {
    return Damaged("the exact payload does not have the model's shape");
  }
  kv.Unpack(reader.rest().data(), slice.range.size());
  return {};
}

CodecInfo ExactCodecInfo() {
  return {.id = CodecId::kExact,
          .name = "exact",
          .make = [](const CodecSpec& /*spec*/, const Backend& backend) -> std::shared_ptr<const Codec> {
            return std::make_shared<const ExactCodec>(backend);
          }};
}

}  // namespace kvtrie
