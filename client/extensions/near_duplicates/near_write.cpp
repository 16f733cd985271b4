#include "client/extensions/near_duplicates/near_write.h"

#include <map>

#include "client/extensions/near_duplicates/address.h"
#include "client/extensions/near_duplicates/gather.h"
#include "client/extensions/near_duplicates/ties.h"
#include "client/write/shipment.h"

namespace kvtrie::near {
namespace {

// A reader of a residual must fetch its bases too, and it can be a base to no other. So it has to save this much.
constexpr double kLargestShare = 0.75;

bool IsText(const Parcel& parcel) {
  return parcel.rows_of != nullptr && parcel.rows_of->MediaIn(parcel.key.range()).empty();
}

}  // namespace

// One piece both ways. Either frame may be empty.
struct NearWrite::Coded {
  EncodedFrame alone;
  Bytes residual;  // Only if it is the smaller.
  std::vector<const Candidate*> bases;
};

// A hand-off's reader is waiting, and a residual would only send it more.
NearWrite::NearWrite(const PipelineContext& context, const PromptWrite& write, const Question& question,
                     Deadline deadline)
    : context_(&context),
      write_(&write),
      question_(&question),
      deadline_(deadline),
      shrink_deadline_(After((deadline - Clock::now()) / 2)),
      makes_residuals_(write.encoder->codec->id() == CodecId::kPredictive && context.share->whole() &&
                       write.readiness == nullptr && write.batches == nullptr) {}

void NearWrite::Shrink(std::vector<Parcel>& parcels) {
  std::vector<Parcel*> wave;
  for (Parcel& parcel : parcels) {
    if (!makes_residuals_ || !IsText(parcel) || !parcel.key.profile || parcel.key.whole.layer_end == kMaxLayers)
      continue;
    if (!wave.empty() &&
        (parcel.rows_of != wave.front()->rows_of || parcel.key.range().end > wave.front()->key.begin + kSearchTokens)) {
      ShrinkWave(std::exchange(wave, {}));
    }
    wave.push_back(&parcel);
  }
  if (!wave.empty()) ShrinkWave(wave);

  // All ranks would post the same.
  if (context_->share->tensor_rank() > 0) return;
  for (const Parcel& parcel : parcels) {
    if (IsText(parcel) && parcel.key.range().size() >= kFewestSharedTokens)
      in_full_.emplace_back(parcel.rows_of, parcel.key);
  }
}

void NearWrite::ShrinkWave(std::span<Parcel* const> segments) {
  if (Passed(shrink_deadline_) || segments.back()->key.range().end < segments.front()->key.begin + kFewestSharedTokens)
    return;
  const std::vector<Base> bases = ChooseBases(*context_, segments, shrink_deadline_);
  if (bases.empty()) return;

  std::vector<Coded> coded;
  TaskWindow<Coded> window(*context_->codec_threads, ThreadPool::Urgency::kUsual, shrink_deadline_);
  for (const Parcel* segment : segments) {
    for (const Parcel::Piece& piece : segment->pieces) {
      while (window.full()) coded.push_back(window.Pop());
      window.Push(piece.raw_bytes, [this, segment, &piece, &bases] { return CodeBothWays(*segment, piece, bases); });
    }
  }
  while (!window.empty()) coded.push_back(window.Pop());
  auto next = std::make_move_iterator(coded.begin());
  for (Parcel* segment : segments) {
    const auto first = std::exchange(next, next + std::ssize(segment->pieces));
    Adopt(*segment, {first, next});
  }
}

NearWrite::Coded NearWrite::CodeBothWays(const Parcel& segment, const Parcel::Piece& piece,
                                         std::span<const Base> bases) const {
  const KeyChain& keys = *segment.rows_of;
  const KvSlice slice = {context_->geometry, &write_->request->kv, piece.in_model, segment.key.range(), keys.tokens()};
  Referred referred = Refer(bases, slice.range, slice.part);
  if (referred.frames.empty() || Passed(shrink_deadline_)) return {};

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
void NearWrite::Adopt(Parcel& segment, std::vector<Coded> pieces) {
  std::set<const Candidate*> bases;
  std::set<Bytes> addresses;
  size_t bytes_alone = 0;
  size_t bytes = 0;
  for (const Coded& piece : pieces) {
    bases.insert(piece.bases.begin(), piece.bases.end());
    bytes_alone += piece.alone.bytes.size();
    bytes += (piece.residual.empty() ? piece.alone.bytes : piece.residual).size();
  }
  for (const Candidate* base : bases) addresses.insert(base->card.address);
  Bytes tie = PackTie(addresses);
  const bool pays = static_cast<double>(bytes + tie.size()) <= kLargestShare * static_cast<double>(bytes_alone);

  const auto frames = std::make_shared<std::map<uint32_t, Bytes>>();  // By their first layer.
  for (size_t index = 0; index < pieces.size(); ++index) {
    Coded& piece = pieces[index];
    if (piece.alone.bytes.empty()) continue;
    CountRoute(*context_->counters, piece.alone, *write_->encoder, *write_->encoder);
    const bool as_residual = pays && !piece.residual.empty();
    if (as_residual) context_->counters->residual_frames->Increment();
    (*frames)[segment.pieces[index].in_segment.layer_begin] =
        std::move(as_residual ? piece.residual : piece.alone.bytes);
  }
  segment.encode = [frames, usual = std::move(segment.encode)](const Parcel::Piece& piece) {
    const auto made = frames->find(piece.in_segment.layer_begin);
    return made == frames->end() ? usual(piece) : Result<Bytes>(std::move(made->second));
  };
  if (!pays) return;

  const Part part = PartOfTie(segment.key.whole);
  segment.pieces.push_back({part, segment.pieces.back().in_model, tie.size()});
  (*frames)[part.layer_begin] = std::move(tie);
  segment.key.whole.layer_end = part.layer_end;
  segment.rows_of = nullptr;  // It gets no card.
  for (const Candidate* base : bases) {
    if (used_bases_.insert(base->card.address).second)
      used_notes_.insert(used_notes_.end(), base->notes.begin(), base->notes.end());
  }
}

Status NearWrite::KeepBases() {
  std::vector<BlockPath> paths;
  for (const Bytes& address : std::exchange(used_bases_, {})) paths.push_back(*PathOf(address));
  const size_t bases = paths.size();
  std::ranges::copy(std::exchange(used_notes_, {}), std::back_inserter(paths));
  const Survey survey = Survey::Take(*context_->router, paths, *question_, deadline_);
  for (size_t index = 0; index < bases; ++index) {
    if (PresenceOf(LegAt(survey, index, paths[index]), paths[index]).code() != Code::kNotFound) continue;
    makes_residuals_ = false;
    return Error(Code::kNotFound, "the base of a near-duplicate was evicted during the put");
  }
  return {};
}

uint64_t NearWrite::PostCards(const v1::WriteTerms& terms) {
  std::vector<Parcel> notes;
  std::set<std::pair<Link, Link>> packed;  // A put that starts over plans some segments twice.
  for (const auto& [keys, segment] : std::exchange(in_full_, {})) {
    if (packed.emplace(segment.parent, segment.own_links().back()).second)
      std::ranges::move(PackCard(*keys, segment), std::back_inserter(notes));
  }
  std::vector<BlockPath> paths(notes.size());
  std::ranges::transform(notes, paths.begin(), [](const Parcel& note) { return note.key.path; });
  const Survey survey = Survey::Take(*context_->router, paths, *question_, deadline_);
  for (size_t index = 0; index < notes.size(); ++index) {
    for (const Holder& holder : LegAt(survey, index, paths[index]).holders) {
      if (holder.owner && holder.answered && holder.end == 0) notes[index].targets.push_back(holder.node);
    }
  }
  std::erase_if(notes, [](const Parcel& note) { return note.targets.empty(); });
  Shipment shipment(*context_, notes, terms, deadline_);
  if (shipment.Send(nullptr, nullptr).ok()) static_cast<void>(shipment.Finish());
  return shipment.bytes();
}

}  // namespace kvtrie::near
