#include "client/read/frame_decoder.h"

#include <algorithm>

#include "client/core/scratch_kv.h"
#include "common/async/spawn.h"
#include "kernels/backends/kv_rows.h"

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

Status CheckWanted(const PipelineContext& context, CodecId id) {
  const Result<const CodecInfo*> found = FindCodec(id);
  KVTRIE_RETURN_IF_ERROR(found.status());
  const CodecInfo& theirs = **found;
  const CodecInfo& ours = *context.codec;
  if (theirs.lossy && (theirs.own_keys || ours.own_keys) && theirs.id != ours.id)
    return Damaged("the frame is of another lossy codec than the one that was asked for");
  if (theirs.holds_kv != ours.holds_kv)
    return Damaged("the frame holds tokens where KV was asked for, or KV where tokens were");
  const Status gives_quality = ChooseCodec(context.quality, id).status();
  return gives_quality.ok() ? gives_quality : Damaged("the frame cannot be used: ", gives_quality.message());
}

}  // namespace

Result<std::shared_ptr<const Codec>> CodecOfFrame(const PipelineContext& context, const FrameHeader& header,
                                                  std::shared_ptr<const Profile> profile) {
  const auto id = static_cast<CodecId>(header.codec);
  KVTRIE_RETURN_IF_ERROR(CheckWanted(context, id));
  const Status fits = profile ? CheckProfile(*profile, context.checkpoint, *context.geometry) : Status();
  if (!fits.ok()) return Damaged(fits.message());
  Result<std::shared_ptr<const Codec>> codec =
      MakeCodec(id, context.quality, std::move(profile), *context.backend, context.turbo);
  if (codec.ok() || codec.status().code() == Code::kIncompatible) return codec;
  return Damaged("the frame cannot be used: ", codec.status().message());
}

Task<Result<std::shared_ptr<const Codec>>> FrameDecoder::CodecFor(VerifiedFrame& frame) const {
  const FrameHeader& header = frame.header();
  const auto id = static_cast<CodecId>(header.codec);
  if (!NeedsProfile(id) || !CheckWanted(*context_, id).ok()) co_return CodecOfFrame(*context_, header, nullptr);
  Result<ProfileFile> found = context_->profiles->FindLoaded(header.profile);
  if (!found->profile) {
    frame.Keep();
    const auto load = [&] { return context_->profiles->Get(header.profile, *node_, deadline_, stop_); };
    found = co_await Offload(load);
  }
  // A frame whose profile is gone can never be read, and would keep a writer with another one from replacing it.
  if (found.status().code() == Code::kNotFound) co_return Damaged(found.status().message());
  KVTRIE_CO_RETURN_IF_ERROR(found.status());
  co_return CodecOfFrame(*context_, header, std::move(found->profile));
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
