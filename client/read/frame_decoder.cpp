#include "client/read/frame_decoder.h"

#include <algorithm>

#include "client/core/scratch_kv.h"
#include "kernels/backends/kv_rows.h"
#include "kernels/codecs/tokens/replay.h"

namespace kvtrie {
namespace {

// For a part of one layer.
void CopyHeldRows(const Geometry& geometry, const KvView& from, const KvView& to, const Part& part, TokenRange rows) {
  while ((rows.begin = to.FirstHeld(part, rows)) < rows.end) {
    const TokenRange run = {rows.begin, to.FirstLeftOut(part, rows)};
    Bytes packed;
    KvRows(geometry, from, part, run).AppendTo(packed);
    KvRows(geometry, to, part, run).Unpack(packed.data(), run.size());
    rows.begin = run.end;
  }
}

}  // namespace

Result<std::shared_ptr<const Codec>> CodecOfFrame(const PipelineContext& context, const FrameHeader& header,
                                                  std::shared_ptr<const Profile> profile) {
  const auto id = static_cast<CodecId>(header.codec);
  if (context.turbo ? IsPredictive(id) : id == CodecId::kTurbo) {
    return Damaged("the frame is of another lossy codec than the one that was asked for");
  }
  if (Replays(id) != Replays(context.fallback.codec->id())) {
    return Damaged("the frame holds tokens where KV was asked for, or KV where tokens were");
  }
  const Status fits = profile ? CheckProfile(*profile, context.checkpoint, *context.geometry) : Status();
  if (!fits.ok()) return Damaged(fits.message());
  Result<std::shared_ptr<const Codec>> codec =
      MakeCodec(id, context.quality, std::move(profile), *context.backend, context.turbo);
  if (codec.ok() || codec.status().code() == Code::kIncompatible) return codec;
  return Damaged("the frame cannot be used: ", codec.status().message());
}

Result<std::shared_ptr<const Codec>> FrameDecoder::CodecFor(const FrameHeader& header) const {
  const auto id = static_cast<CodecId>(header.codec);
  const bool unwanted = !ChooseCodec(context_->quality, id).ok() || (context_->turbo && IsPredictive(id));
  if (!NeedsProfile(id) || unwanted) return CodecOfFrame(*context_, header, nullptr);
  Result<std::shared_ptr<const Profile>> found = context_->profiles->Get(header.profile, *node_, deadline_, stop_);
  // A frame whose profile is gone can never be read, and would keep a writer with another one from replacing it.
  if (found.status().code() == Code::kNotFound) return Damaged(found.status().message());
  KVTRIE_RETURN_IF_ERROR(found.status());
  return CodecOfFrame(*context_, header, *std::move(found));
}

Status FrameDecoder::Decode(const Codec& codec, const VerifiedFrame& frame, const KeyChain& keys,
                            const KvView& destination) const {
  if (Passed(deadline_)) return Error(Code::kDeadlineExceeded, "the deadline passed while decoding");
  const Geometry& geometry = *context_->geometry;
  KvSlice slice = {&geometry, &destination, frame.header().part, frame.header().range, keys.tokens()};
  const TokenRange rows = {slice.range.begin, frame.usable_end()};
  if (context_->shard->Holds(slice.part) && destination.FirstLeftOut(slice.part, rows) == rows.end)
    return codec.Decode(frame.payload(), slice, rows.end);

  const ScratchKv scratch(geometry, slice.part, slice.range);
  slice.view = &scratch.view();
  KVTRIE_RETURN_IF_ERROR(codec.Decode(frame.payload(), slice, frame.usable_end()));
  for (const Part& held : context_->shard->held()) {
    const Part own = held.Overlap(slice.part);
    for (uint32_t layer = own.layer_begin; layer < own.layer_end; ++layer)
      CopyHeldRows(geometry, scratch.view(), destination, {layer, layer + 1, own.head_begin, own.head_end}, rows);
  }
  return {};
}

}  // namespace kvtrie
