#pragma once

#include <memory>
#include <optional>

#include "client/core/counters.h"
#include "client/profiles/profile_file.h"
#include "common/frame/frame.h"
#include "kernels/codecs/registry.h"

namespace kvtrie {

struct EncodedFrame {
  SharedBytes bytes;
  bool refined = false;  // It took more bits than usual.
};

// A writer's codec, with the profile that it codes by if it needs one.
struct FrameEncoder {
  std::shared_ptr<const Codec> codec;
  std::optional<ProfileFile> profile;

  // It fails for a lossy codec without a profile.
  static Result<FrameEncoder> Make(CodecId id, Quality quality, std::optional<TurboWidths> turbo,
                                   std::optional<ProfileFile> profile, const Backend& backend);

  // What holds the KV that the codec cannot.
  static FrameEncoder FallbackFor(const CodecInfo& codec, const Backend& backend);

  [[nodiscard]] std::optional<Digest> profile_hash() const {
    return profile ? std::optional(profile->profile->hash()) : std::nullopt;
  }

  // What comes before a payload, and after it.
  [[nodiscard]] Bytes Begin(const KeyChain& keys, const KvSlice& slice, size_t expected_payload = 0) const;
  [[nodiscard]] EncodedFrame End(Bytes frame, TokenRange range) const;
  [[nodiscard]] EncodedFrame End(WritableBytes frame, TokenRange range) const;  // It ends with room for its seal.

  // A whole frame. It fails for KV that the codec cannot hold.
  [[nodiscard]] Result<EncodedFrame> Encode(const KeyChain& keys, KvSlice slice) const;
};

// The tokens of the range whose ids say nothing of their KV.
std::vector<TokenRange> PlaceholdersIn(const KeyChain& keys, TokenRange range);

void CountFrame(const PipelineCounters& counters, const EncodedFrame& frame, bool by_fallback);

}  // namespace kvtrie
