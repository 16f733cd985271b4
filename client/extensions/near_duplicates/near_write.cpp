#include "client/extensions/near_duplicates/near_write.h"

#include "client/extensions/near_duplicates/address.h"
#include "client/extensions/near_duplicates/base_manifest.h"
#include "client/extensions/near_duplicates/gather.h"
#include "client/write/object_write.h"

namespace kvtrie::near {
namespace {

// A reader of a residual must fetch its bases too, and it can be a base to no other. So it has to save this much.
constexpr double kLargestShare = 0.75;

bool IsText(const SegmentWrite& segment_write) {
  return segment_write.rows_of != nullptr && segment_write.rows_of->MediaIn(segment_write.key.range()).empty();
}

std::function<Bytes()> GiveOnce(Bytes frame) {
  return [kept = std::make_shared<Bytes>(std::move(frame))] { return std::move(*kept); };
}

}  // namespace

// One piece both ways. Either frame may be empty.
struct NearWrite::Coded {
  EncodedFrame alone;
  Bytes residual;  // Only if it is the smaller.
  std::vector<const Candidate*> bases;
};

// A hand-off's reader is waiting, and a residual would only send it more.
NearWrite::NearWrite(const PipelineContext& context, const PromptWrite& write, const LookupOptions& lookup_options,
                     Deadline deadline)
    : context_(&context),
      write_(&write),
      lookup_options_(&lookup_options),
      deadline_(deadline),
      shrink_deadline_(After((deadline - Clock::now()) / 2)),
      makes_residuals_(write.encoder->codec->id() == CodecId::kPredictive && context.shard->whole() &&
                       write.supply.readiness == nullptr) {}

void NearWrite::BeforeSend(std::vector<SegmentWrite>& segment_writes) {
  std::vector<SegmentWrite*> wave;
  for (SegmentWrite& segment_write : segment_writes) {
    if (!makes_residuals_ || !IsText(segment_write) || !segment_write.key.profile ||
        segment_write.key.whole.layer_end == kMaxLayers)
      continue;
    if (!wave.empty() && (segment_write.rows_of != wave.front()->rows_of ||
                          segment_write.key.range().end > wave.front()->key.begin + kSearchTokens)) {
      ShrinkWave(std::exchange(wave, {}));
    }
    wave.push_back(&segment_write);
  }
  if (!wave.empty()) ShrinkWave(wave);

  // All ranks would post the same.
  if (context_->shard->tensor_rank() > 0) return;
  for (const SegmentWrite& segment_write : segment_writes) {
    if (IsText(segment_write) && segment_write.key.range().size() >= kFewestSharedTokens)
      in_full_.emplace_back(segment_write.rows_of, segment_write.key);
  }
}

void NearWrite::ShrinkWave(std::span<SegmentWrite* const> segments) {
  if (Passed(shrink_deadline_) || segments.back()->key.range().end < segments.front()->key.begin + kFewestSharedTokens)
    return;
  const std::vector<Base> bases = ChooseBases(*context_, segments, shrink_deadline_);
  if (bases.empty()) return;

  std::vector<Coded> coded;
  TaskWindow<Coded> window(*context_->codec_threads, ThreadPool::Urgency::kUsual, shrink_deadline_);
  for (const SegmentWrite* segment : segments) {
    for (const SegmentWrite::Piece& piece : segment->pieces) {
      while (window.full()) coded.push_back(SyncWait(window.Pop()));
      window.Push(piece.raw_bytes, [this, segment, &piece, &bases] { return CodeBothWays(*segment, piece, bases); });
    }
  }
  while (!window.empty()) coded.push_back(SyncWait(window.Pop()));
  auto next = std::make_move_iterator(coded.begin());
  for (SegmentWrite* segment : segments) {
    const auto first = std::exchange(next, next + std::ssize(segment->pieces));
    Adopt(*segment, {first, next});
  }
}

NearWrite::Coded NearWrite::CodeBothWays(const SegmentWrite& segment, const SegmentWrite::Piece& piece,
                                         std::span<const Base> bases) const {
  const KeyChain& keys = *segment.rows_of;
  const KvSlice slice = {context_->geometry, &write_->request->kv, piece.in_model, segment.key.range(), keys.tokens()};
  Referred referred = Refer(bases, slice.range, slice.part);
  if (referred.frames.empty() || Passed(shrink_deadline_)) return {};

  Coded coded;
  const auto code = [&](const KvSlice& on_host) { coded = CodeAgainst(std::move(referred), keys, on_host); };
  return write_->supply.encoder->OnHost(slice, shrink_deadline_, code).ok() ? std::move(coded) : Coded();
}

NearWrite::Coded NearWrite::CodeAgainst(Referred referred, const KeyChain& keys, const KvSlice& slice) const {
  const FrameEncoder& usual = *write_->encoder;
  const std::shared_ptr<const ResidualCodec> codec =
      CodecAgainst(std::move(referred.frames), *usual.codec, *context_->backend);
  Bytes alone = usual.Begin(keys, slice);
  Bytes residual = FrameEncoder{codec, usual.profile}.Begin(keys, slice);
  if (!codec->EncodeBoth(slice, referred.references, alone, residual).ok()) return {};
  const bool smaller = residual.size() > PayloadOffset(slice.range) && residual.size() < alone.size();
  Coded coded = {usual.End(std::move(alone), slice.range)};
  if (!smaller) return coded;
  SealFrame(residual);
  return {std::move(coded.alone), std::move(residual), std::move(referred.candidates)};
}

// A piece with no frame yet is left to the segment's own encoder.
void NearWrite::Adopt(SegmentWrite& segment, std::vector<Coded> pieces) {
  std::set<const Candidate*> bases;
  std::set<Bytes> addresses;
  size_t bytes_alone = 0;
  size_t bytes = 0;
  for (const Coded& piece : pieces) {
    bases.insert(piece.bases.begin(), piece.bases.end());
    bytes_alone += piece.alone.bytes.span.size();
    bytes += piece.residual.empty() ? piece.alone.bytes.span.size() : piece.residual.size();
  }
  for (const Candidate* base : bases) addresses.insert(base->record.address);
  const Bytes manifest = PackBaseManifest(addresses);
  const bool pays = static_cast<double>(bytes + manifest.size()) <= kLargestShare * static_cast<double>(bytes_alone);

  for (size_t index = 0; index < pieces.size(); ++index) {
    Coded& piece = pieces[index];
    const ByteSpan alone = piece.alone.bytes.span;
    if (alone.empty()) continue;
    CountFrame(*context_->counters, piece.alone, /*by_fallback=*/false);
    const bool as_residual = pays && !piece.residual.empty();
    if (as_residual) context_->counters->residual_frames->Increment();
    segment.pieces[index].make = GiveOnce(as_residual ? std::move(piece.residual) : Bytes(alone.begin(), alone.end()));
  }
  if (!pays) return;

  const Part part = PartOfBaseManifest(segment.key.whole);
  segment.pieces.push_back({part, segment.pieces.back().in_model, manifest.size(), GiveOnce(manifest)});
  segment.key.whole.layer_end = part.layer_end;
  segment.rows_of = nullptr;  // It gets no similarity record.
  for (const Candidate* base : bases) {
    if (used_bases_.insert(base->record.address).second)
      used_notes_.insert(used_notes_.end(), base->notes.begin(), base->notes.end());
  }
}

Status NearWrite::AfterSend() {
  std::vector<BlockPath> paths;
  for (const Bytes& address : std::exchange(used_bases_, {})) paths.push_back(*PathOf(address));
  const size_t bases = paths.size();
  std::ranges::copy(std::exchange(used_notes_, {}), std::back_inserter(paths));
  const LookupFanout fanout = SyncWait(LookupFanout::Take(*context_->router, paths, *lookup_options_, deadline_));
  for (size_t index = 0; index < bases; ++index) {
    if (PresenceOf(fanout.PlacementRangeAt(index, paths[index]), paths[index]).code() != Code::kNotFound) continue;
    makes_residuals_ = false;
    return Error(Code::kNotFound, "the base of a near-duplicate was evicted during the put");
  }
  return {};
}

uint64_t NearWrite::AfterSuccess() {
  std::vector<SegmentWrite> notes;
  std::set<std::pair<Link, Link>> packed;  // A put that starts over plans some segments twice.
  for (const auto& [keys, segment] : std::exchange(in_full_, {})) {
    if (packed.emplace(segment.parent, segment.own_links().back()).second)
      std::ranges::move(PackSimilarityRecord(*keys, segment), std::back_inserter(notes));
  }
  return SyncWait(WriteObjects(*context_, std::move(notes), write_->keys->salt_tag, *lookup_options_, deadline_)).bytes;
}

}  // namespace kvtrie::near
