#include "kernels/codecs/predictive/predictive.h"

#include "kernels/codecs/codec_info.h"
#include "kernels/codecs/predictive/costs.h"
#include "kernels/codecs/predictive/decoder.h"
#include "kernels/codecs/predictive/encoder.h"
#include "kernels/codecs/predictive/stand_ins.h"

namespace kvtrie {

Status PredictiveCodec::Encode(const KvSlice& slice, Bytes& out, const predictive::Observer& observe) const {
  using predictive::Guard;
  const Result<predictive::Coding> coding = CodingOf(slice.part);
  KVTRIE_RETURN_IF_ERROR(coding.status());
  Result<std::vector<predictive::StandIn>> stand_ins = ChooseStandIns(*coding, slice);
  KVTRIE_RETURN_IF_ERROR(stand_ins.status());
  for (Guard guard;;) {
    Result<predictive::Attempt> attempt = Analyse(*coding, slice, *stand_ins, guard, observe);
    KVTRIE_RETURN_IF_ERROR(attempt.status());
    const bool refined = guard.refining();
    const bool pointless = attempt->exact_rows.size() >
                           predictive::MostExactRows(static_cast<uint32_t>(coding->groups()), slice.range.size());
    const Guard::Verdict verdict = pointless ? Guard::Verdict::kRefuse : guard.Judge(attempt->excess);
    if (verdict == Guard::Verdict::kRefuse)
      return Invalid("the KV lies far outside what the profile was calibrated on");
    if (verdict == Guard::Verdict::kRefine) continue;
    WritePayload(*coding, slice,
                 {.quality = quality_,
                  .refined = refined,
                  .stand_ins = *std::move(stand_ins),
                  .exact_rows = std::move(attempt->exact_rows),
                  .groups = std::move(attempt->groups)},
                 out);
    return {};
  }
}

Status PredictiveCodec::Decode(ByteSpan payload, const KvSlice& slice, uint32_t stop) const {
  const Result<predictive::Coding> coding = CodingOf(slice.part);
  if (!coding.ok()) return Damaged(coding.status().message());
  const Result<predictive::Payload> fields = ReadPayload(*coding, slice, payload);
  KVTRIE_RETURN_IF_ERROR(fields.status());
  return Synthesise(*coding, slice, *fields, stop);
}

bool PredictiveCodec::WasRefined(ByteSpan payload) const { return predictive::SaysRefined(payload); }

Result<predictive::Coding> PredictiveCodec::CodingOf(const Part& part) const {
  const Result<const SpanModel*> span = profile_->SpanOf(part);
  KVTRIE_RETURN_IF_ERROR(span.status());
  return predictive::Coding{backend_, profile_.get(), *span, &profile_->tuning(quality_), quality_};
}

CodecInfo PredictiveCodecInfo() {
  return {.id = CodecId::kPredictive,
          .name = "predictive",
          .lossy = true,
          .needs_profile = true,
          .make = [](const CodecSpec& spec, const Backend& backend) -> std::shared_ptr<const Codec> {
            return std::make_shared<const PredictiveCodec>(backend, spec.profile, spec.quality);
          }};
}

}  // namespace kvtrie
