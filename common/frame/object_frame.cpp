#include "common/frame/object_frame.h"

namespace kvtrie {
namespace {

constexpr uint8_t kObjectVersion = 1;
constexpr uint16_t kNoCodec = 0;

}  // namespace

Bytes ObjectFrame(const ObjectKey& key, ByteSpan object, uint32_t piece) {
  const ByteSpan rest = object.subspan(piece * kObjectPieceBytes);
  const ByteSpan bytes = rest.first(std::min(kObjectPieceBytes, rest.size()));
  Bytes frame = BeginFrame({kNoCodec, kObjectRange, ObjectKey::PartOf(piece)}, std::span(&key.name, 1), bytes.size());
  AppendField(frame, kObjectVersion);
  AppendField(frame, uint64_t{object.size()});
  AppendBytes(frame, bytes);
  SealFrame(frame);
  return frame;
}

Status ObjectAssembler::Add(ByteSpan frame) {
  const Result<OpenedFrame> opened = OpenFrame(frame);
  KVTRIE_RETURN_IF_ERROR(opened.status());
  if (opened->header.range != kObjectRange || opened->links.front() != key_.name)
    return Damaged("the frame belongs to another prompt, model or object");
  FieldReader reader(opened->payload);
  if (opened->header.codec != kNoCodec || reader.Read<uint8_t>() != kObjectVersion)
    return Damaged("the frame is not an object of format ", int{kObjectVersion});
  const auto size = reader.Read<uint64_t>();
  if (bytes_.empty()) size_ = size;
  if (size != size_ || size > kMaxObjectBytes || bytes_.size() >= size ||
      opened->header.part != ObjectKey::PartOf(static_cast<uint32_t>(bytes_.size() / kObjectPieceBytes)) ||
      reader.rest().size() != std::min(kObjectPieceBytes, size - bytes_.size())) {
    return Damaged("a piece of the object is out of place");
  }
  bytes_.reserve(size);
  AppendBytes(bytes_, reader.rest());
  return {};
}

}  // namespace kvtrie
