// The one place that decides which codec serves a quality.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "common/base/quality.h"
#include "kernels/backend/backend.h"
#include "kernels/codecs/codec.h"
#include "kernels/format/profile.h"

namespace kvtrie {

Result<CodecId> ParseCodec(std::string_view name);

constexpr bool NeedsProfile(CodecId codec) { return codec == CodecId::kPredictive; }

// The codec that a writer uses. It fails if `forced` cannot give the quality.
Result<CodecId> ChooseCodec(Quality quality, std::optional<CodecId> forced);

// It fails for an unknown codec, for one that cannot give the quality, and for one that lacks its profile.
Result<std::shared_ptr<const Codec>> MakeCodec(CodecId codec, Quality quality, std::shared_ptr<const Profile> profile,
                                               const Backend& backend);

}  // namespace kvtrie
