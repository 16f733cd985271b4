#include "client/extensions/near_duplicates/base_frame.h"

#include "client/extensions/near_duplicates/base_manifest.h"

namespace kvtrie::near {

Result<SharedBase> OpenBase(ByteSpan frame) {
  if (IsBaseManifest(frame)) return SharedBase();
  const Result<OpenedFrame> opened = OpenFrame(frame);
  KVTRIE_RETURN_IF_ERROR(opened.status());
  if (static_cast<CodecId>(opened->header.codec) != CodecId::kPredictive) return SharedBase();
  return std::make_shared<const BaseFrame>(BaseFrame{opened->header,
                                                     FieldReader(frame.last(sizeof(Checksum))).Read<Checksum>(),
                                                     {opened->payload.begin(), opened->payload.end()}});
}

BaseName BaseName::Parse(ByteSpan name) {
  FieldReader reader(name);
  return {reader.Read<Checksum>(), {reader.rest().begin(), reader.rest().end()}};
}

Bytes BaseName::Serialise() const {
  Bytes name;
  AppendField(name, checksum);
  AppendBytes(name, address);
  return name;
}

std::shared_ptr<const ResidualCodec> CodecAgainst(std::vector<SharedBase> bases, const Codec& like,
                                                  const Backend& backend) {
  ResidualCodec::Bases bound;
  for (const SharedBase& base : bases) bound.frames.push_back({base->header.range, base->payload});
  bound.memory = std::make_shared<const std::vector<SharedBase>>(std::move(bases));
  const CodecSpec spec = like.spec();
  return std::make_shared<const ResidualCodec>(backend, spec.profile, spec.quality, std::move(bound));
}

}  // namespace kvtrie::near
