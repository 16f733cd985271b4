#include "client/core/frame_encoder.h"

#include <algorithm>

#include "kernels/codecs/tokens/replay.h"

namespace kvtrie {

Result<FrameEncoder> FrameEncoder::Make(CodecId id, Quality quality, std::optional<TurboWidths> turbo,
                                        std::optional<ProfileFile> profile, const Backend& backend) {
  if (!NeedsProfile(id)) profile.reset();
  Result<std::shared_ptr<const Codec>> codec =
      MakeCodec(id, quality, profile ? profile->profile : nullptr, backend, turbo);
  KVTRIE_RETURN_IF_ERROR(codec.status());
  return FrameEncoder{*std::move(codec), std::move(profile)};
}

// A writer that named raw wants no time spent on coding.
FrameEncoder FrameEncoder::FallbackFor(CodecId id, const Backend& backend) {
  if (Replays(id)) return *Make(CodecId::kTokenIds, Quality::kExact, std::nullopt, std::nullopt, backend);
  return *Make(id == CodecId::kRaw ? id : CodecId::kExact, Quality::kExact, std::nullopt, std::nullopt, backend);
}

std::vector<TokenRange> PlaceholdersIn(const KeyChain& keys, TokenRange range) {
  const std::span<const Media> media = keys.MediaIn(range);
  std::vector<TokenRange> placeholders(media.size());
  std::ranges::transform(media, placeholders.begin(), &Media::range);
  return placeholders;
}

void CountRoute(const PipelineCounters& counters, const EncodedFrame& frame, const FrameEncoder& encoder,
                const FrameEncoder& usual) {
  counters.encoded_frames->Increment();
  if (frame.route == EncodedFrame::Route::kRefined) counters.refined_frames->Increment();
  if (frame.route == EncodedFrame::Route::kFallback || encoder.codec->id() != usual.codec->id())
    counters.fallback_frames->Increment();
}

Bytes FrameEncoder::Begin(const KeyChain& keys, const KvSlice& slice) const {
  return BeginFrame({static_cast<uint16_t>(codec->id()), slice.range, slice.part, profile_hash().value_or(Digest())},
                    keys);
}

EncodedFrame FrameEncoder::End(Bytes frame, TokenRange range) const {
  const bool refined = codec->WasRefined(ByteSpan(frame).subspan(PayloadOffset(range)));
  SealFrame(frame);
  return {std::move(frame), refined ? EncodedFrame::Route::kRefined : EncodedFrame::Route::kUsual};
}

Result<EncodedFrame> FrameEncoder::Encode(const KeyChain& keys, KvSlice slice) const {
  const std::vector<TokenRange> placeholders = PlaceholdersIn(keys, slice.range);
  slice.unknown_ids = placeholders;
  Bytes frame = Begin(keys, slice);
  KVTRIE_RETURN_IF_ERROR(codec->Encode(slice, frame));
  return End(std::move(frame), slice.range);
}

Result<EncodedFrame> FrameEncoder::EncodeOr(const FrameEncoder& fallback, const KeyChain& keys,
                                            const KvSlice& slice) const {
  Result<EncodedFrame> frame = Encode(keys, slice);
  if (frame.ok()) return frame;
  frame = fallback.Encode(keys, slice);
  if (frame.ok()) frame->route = EncodedFrame::Route::kFallback;
  return frame;
}

}  // namespace kvtrie
