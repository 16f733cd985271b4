#include "kernels/codecs/residual/residual.h"

#include "kernels/codecs/codec_info.h"
#include "kernels/codecs/predictive/decoder.h"
#include "kernels/codecs/predictive/stand_ins.h"
#include "kernels/codecs/residual/encoder.h"
#include "kernels/codecs/residual/payload.h"

namespace kvtrie {

CodecSpec ResidualCodec::spec() const {
  CodecSpec spec = alone_.spec();
  spec.id = id();
  return spec;
}

Status ResidualCodec::Encode(const KvSlice& /*slice*/, Bytes& /*out*/) const {
  return Invalid("a residual is written only against a near-duplicate: set near_duplicates");
}

Status ResidualCodec::EncodeBoth(const KvSlice& slice, std::span<const residual::Reference> references, Bytes& alone,
                                 Bytes& out) const {
  const Result<predictive::Coding> coding = alone_.CodingOf(slice.part);
  KVTRIE_RETURN_IF_ERROR(coding.status());
  const Result<residual::Guide> guide =
      residual::Guide::Make(*coding, slice, slice.range.end, references, bases_.frames);
  if (!guide.ok() || !predictive::ListStandIns(*coding->profile, slice).empty()) return alone_.Encode(slice, alone);

  residual::Encoder encoder(*coding, slice, *guide);
  KVTRIE_RETURN_IF_ERROR(
      alone_.Encode(slice, alone, [&](const predictive::Quantised& seen) { encoder.Observe(seen); }));
  if (std::optional<predictive::Payload> body = encoder.Finish()) {
    body->quality = alone_.spec().quality;
    residual::WritePayload(*coding, slice, references, *guide, *body, out);
  }
  return {};
}

Status ResidualCodec::Decode(ByteSpan payload, const KvSlice& slice, uint32_t stop) const {
  const Result<predictive::Coding> coding = alone_.CodingOf(slice.part);
  if (!coding.ok()) return Damaged(coding.status().message());
  const Result<residual::Preamble> preamble = residual::ReadPreamble(payload, slice.range);
  KVTRIE_RETURN_IF_ERROR(preamble.status());
  if (preamble->quality != alone_.spec().quality) return Damaged("the frame is not of the quality that was asked for");
  const Result<residual::Guide> guide =
      residual::Guide::Make(*coding, slice, stop, preamble->references, bases_.frames);
  KVTRIE_RETURN_IF_ERROR(guide.status());
  const Result<predictive::Payload> body = ReadBody(*coding, slice, *guide, preamble->rest);
  KVTRIE_RETURN_IF_ERROR(body.status());

  return Synthesise(*coding, slice, *body, stop, [&](size_t group, CoefficientPlan plan, MatrixView<int16_t> quarters) {
    for (size_t row = 0; row < plan.tokens.size(); ++row) {
      if (guide->Guides(row)) guide->Rebuild(group, row, plan.tokens[row], body->groups[group], quarters.Row(row));
    }
    const std::vector<TokenPlan> fresh = guide->OnlyFresh(plan.tokens);
    plan.tokens = fresh;
    coding->backend->Dequantise(plan, body->groups[group].symbols, quarters);
  });
}

Result<std::vector<residual::Reference>> ResidualCodec::ReferencesOf(ByteSpan payload, TokenRange range) {
  Result<residual::Preamble> preamble = residual::ReadPreamble(payload, range);
  KVTRIE_RETURN_IF_ERROR(preamble.status());
  return std::move(preamble->references);
}

CodecInfo ResidualCodecInfo() {
  return {.id = CodecId::kResidual,
          .name = "predictive",
          .selectable = false,
          .lossy = true,
          .needs_profile = true,
          .make = [](const CodecSpec& spec, const Backend& backend) -> std::shared_ptr<const Codec> {
            return std::make_shared<const ResidualCodec>(backend, spec.profile, spec.quality);
          }};
}

}  // namespace kvtrie
