// The one place that decides which codec serves a quality.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "common/base/quality.h"
#include "kernels/backends/backend.h"
#include "kernels/codecs/codec.h"
#include "kernels/format/profile.h"
#include "kernels/format/turbo_widths.h"

namespace kvtrie {

Result<CodecId> ParseCodec(std::string_view name);

constexpr bool IsPredictive(CodecId codec) { return codec == CodecId::kPredictive || codec == CodecId::kResidual; }
constexpr bool NeedsProfile(CodecId codec) { return IsPredictive(codec) || codec == CodecId::kLadder; }

// The codec that a writer uses. It fails if `forced` cannot give the quality.
Result<CodecId> ChooseCodec(Quality quality, std::optional<CodecId> forced, bool has_profile = false);

// It fails for an unknown codec, for one that cannot give the quality, and for one that lacks its profile.
// `widths` replaces the quality's own for turbo. It must be valid, and the other codecs ignore it.
Result<std::shared_ptr<const Codec>> MakeCodec(CodecId codec, Quality quality, std::shared_ptr<const Profile> profile,
                                               const Backend& backend,
                                               std::optional<TurboWidths> widths = std::nullopt);

}  // namespace kvtrie
