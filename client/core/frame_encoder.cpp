#include "client/core/frame_encoder.h"

#include <algorithm>

namespace kvtrie {

Result<FrameEncoder> FrameEncoder::Make(CodecId id, Quality quality, std::optional<TurboWidths> turbo,
                                        std::optional<ProfileFile> profile, const Backend& backend) {
  if (!NeedsProfile(id)) profile.reset();
  Result<std::shared_ptr<const Codec>> codec =
      MakeCodec(id, quality, profile ? profile->profile : nullptr, backend, turbo);
  KVTRIE_RETURN_IF_ERROR(codec.status());
  return FrameEncoder{*std::move(codec), std::move(profile)};
}

FrameEncoder FrameEncoder::FallbackFor(const CodecInfo& codec, const Backend& backend) {
  return *Make(codec.fallback, Quality::kExact, std::nullopt, std::nullopt, backend);
}

std::vector<TokenRange> PlaceholdersIn(const KeyChain& keys, TokenRange range) {
  const std::span<const Media> media = keys.MediaIn(range);
  std::vector<TokenRange> placeholders(media.size());
  std::ranges::transform(media, placeholders.begin(), &Media::range);
  return placeholders;
}

void CountFrame(const PipelineCounters& counters, const EncodedFrame& frame, bool by_fallback) {
  counters.encoded_frames->Increment();
  if (frame.refined) counters.refined_frames->Increment();
  if (by_fallback) counters.fallback_frames->Increment();
}

// With room for the KV as it is, unless the codec is lossy.
Bytes FrameEncoder::Begin(const KeyChain& keys, const KvSlice& slice) const {
  const CodecInfo& info = **FindCodec(codec->id());
  return BeginFrame({static_cast<uint16_t>(info.id), slice.range, slice.part, profile_hash().value_or(Digest())}, keys,
                    info.lossy ? 0 : slice.geometry->BytesOf(slice.part, slice.range.size()));
}

EncodedFrame FrameEncoder::End(Bytes frame, TokenRange range) const {
  const bool refined = codec->WasRefined(ByteSpan(frame).subspan(PayloadOffset(range)));
  SealFrame(frame);
  return {std::move(frame), refined};
}

Result<EncodedFrame> FrameEncoder::Encode(const KeyChain& keys, KvSlice slice) const {
  const std::vector<TokenRange> placeholders = PlaceholdersIn(keys, slice.range);
  slice.unknown_ids = placeholders;
  Bytes frame = Begin(keys, slice);
  KVTRIE_RETURN_IF_ERROR(codec->Encode(slice, frame));
  return End(std::move(frame), slice.range);
}

}  // namespace kvtrie
