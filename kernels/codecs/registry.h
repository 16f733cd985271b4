// The codecs of this process, and which of them serves a quality. Any thread may call.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "common/base/quality.h"
#include "kernels/codecs/codec_info.h"
#include "kernels/format/profile.h"
#include "kernels/format/turbo_widths.h"

namespace kvtrie {

// Adds to the built-in ones. It fails if the id or the name is taken.
Status RegisterCodec(const CodecInfo& info);

// It fails with kIncompatible for an unknown id. What it gives lasts as long as the process.
Result<const CodecInfo*> FindCodec(CodecId codec);
Result<CodecId> ParseCodec(std::string_view name);

// False for an unknown id.
bool NeedsProfile(CodecId codec);

// False for `high` in float8_e5m2, whose own rounding takes any step past the cap.
bool PredictiveGives(Quality quality, DType dtype);

// The codec that a writer uses. It fails if `forced` cannot give the quality, but exact stands in for predictive.
Result<CodecId> ChooseCodec(Quality quality, std::optional<CodecId> forced, bool has_profile = false,
                            DType dtype = DType::kBFloat16);

// It fails for an unknown codec, for one that cannot give the quality, and for one that lacks its profile.
// `widths` replaces the quality's own for turbo. It must be valid, and the other codecs ignore it.
Result<std::shared_ptr<const Codec>> MakeCodec(CodecId codec, Quality quality, std::shared_ptr<const Profile> profile,
                                               const Backend& backend,
                                               std::optional<TurboWidths> widths = std::nullopt);

}  // namespace kvtrie
