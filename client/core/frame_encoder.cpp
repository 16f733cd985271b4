#include "client/core/frame_encoder.h"

#include <algorithm>

#include "common/buffer/buffer_pool.h"
#include "common/frame/checksum.h"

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

Bytes FrameEncoder::Begin(const KeyChain& keys, const KvSlice& slice, size_t expected_payload) const {
  return BeginFrame({static_cast<uint16_t>(codec->id()), slice.range, slice.part, profile_hash().value_or(Digest())},
                    keys, expected_payload);
}

EncodedFrame FrameEncoder::End(Bytes frame, TokenRange range) const {
  const bool refined = codec->WasRefined(ByteSpan(frame).subspan(PayloadOffset(range)));
  SealFrame(frame);
  return {ShareBuffer(std::move(frame)), refined};
}

EncodedFrame FrameEncoder::End(WritableBytes frame, TokenRange range) const {
  const ByteSpan unsealed = frame.span.first(frame.span.size() - sizeof(Checksum));
  const bool refined = codec->WasRefined(unsealed.subspan(PayloadOffset(range)));
  SealFrameInPlace(frame.span);
  return {std::move(frame).Share(), refined};
}

Result<EncodedFrame> FrameEncoder::Encode(const KeyChain& keys, KvSlice slice) const {
  const std::vector<TokenRange> placeholders = PlaceholdersIn(keys, slice.range);
  slice.unknown_ids = placeholders;
  const bool lossy = (*FindCodec(codec->id()))->lossy;
  Bytes frame = Begin(keys, slice, lossy ? 0 : slice.geometry->BytesOf(slice.part, slice.range.size()));
  KVTRIE_RETURN_IF_ERROR(codec->Encode(slice, frame));
  return End(std::move(frame), slice.range);
}

}  // namespace kvtrie
