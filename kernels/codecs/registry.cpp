#include "kernels/codecs/registry.h"

#include <array>
#include <utility>

#include "kernels/codecs/exact/exact.h"
#include "kernels/codecs/ladder/ladder.h"
#include "kernels/codecs/predictive/predictive.h"
#include "kernels/codecs/raw/raw.h"
#include "kernels/codecs/residual/residual.h"
#include "kernels/codecs/tokens/replay.h"
#include "kernels/codecs/turbo/turbo.h"

namespace kvtrie {
namespace {

struct KnownCodec {
  CodecId id;
  std::string_view name;
  bool lossy = false;
};

constexpr std::array<KnownCodec, 6> kKnownCodecs = {{{CodecId::kRaw, "raw", false},
                                                     {CodecId::kExact, "exact", false},
                                                     {CodecId::kTurbo, "turbo", true},
                                                     {CodecId::kPredictive, "predictive", true},
                                                     {CodecId::kTokens, "tokens", false},
                                                     {CodecId::kTokenIds, "token_ids", false}}};

}  // namespace

Result<CodecId> ParseCodec(std::string_view name) {
  for (const KnownCodec& codec : kKnownCodecs) {
    if (name == codec.name) return codec.id;
  }
  return Invalid("unknown codec '", name,
                 "': choose raw, exact, turbo or predictive, or to store no KV tokens or token_ids");
}

Result<CodecId> ChooseCodec(Quality quality, std::optional<CodecId> forced, bool has_profile) {
  const CodecId chosen = forced.value_or(quality == Quality::kExact ? CodecId::kExact : CodecId::kPredictive);
  for (const KnownCodec& codec : kKnownCodecs) {
    if ((IsPredictive(chosen) ? CodecId::kPredictive : chosen) == codec.id && codec.lossy &&
        quality == Quality::kExact) {
      return Invalid("the codec ", codec.name,
                     " is lossy, so it cannot give the quality exact: choose high, medium or low");
    }
  }
  return chosen == CodecId::kExact && has_profile ? CodecId::kLadder : chosen;
}

Result<std::shared_ptr<const Codec>> MakeCodec(CodecId codec, Quality quality, std::shared_ptr<const Profile> profile,
                                               const Backend& backend, std::optional<TurboWidths> widths) {
  if (widths) KVTRIE_RETURN_IF_ERROR(Validate(*widths));
  KVTRIE_RETURN_IF_ERROR(ChooseCodec(quality, codec).status());
  if (NeedsProfile(codec) && !profile) {
    return Invalid("storing at the quality ", QualityName(quality),
                   " needs a profile: make one with `kvtrie calibrate`");
  }
  switch (codec) {
    case CodecId::kRaw:
      return {std::make_shared<const RawCodec>()};
    case CodecId::kPredictive:
      return {std::make_shared<const PredictiveCodec>(backend, std::move(profile), quality)};
    case CodecId::kResidual:
      return {std::make_shared<const ResidualCodec>(backend, std::move(profile), quality)};
    case CodecId::kExact:
      return {std::make_shared<const ExactCodec>(backend)};
    case CodecId::kLadder:
      return {std::make_shared<const LadderCodec>(backend, std::move(profile))};
    case CodecId::kTurbo:
      return {std::make_shared<const TurboCodec>(backend, widths.value_or(DefaultTurboWidths(quality)))};
    case CodecId::kTokens:
    case CodecId::kTokenIds:
      return {std::make_shared<const ReplayCodec>(codec)};
  }
  return Error(Code::kIncompatible, "codec ", static_cast<int>(codec), " is unknown to this release");
}

}  // namespace kvtrie
