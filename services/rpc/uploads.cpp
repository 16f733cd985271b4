#include "services/rpc/uploads.h"

#include <algorithm>
#include <utility>

#include "common/base/copy.h"
#include "common/keys/model_label.h"
#include "common/rpc/wire.h"

namespace kvtrie {

SegmentUpload::~SegmentUpload() {
  if (!finished_ && terms_) store_->Abandon(caller_, segments_, terms_->write_id);
}

Task<Status> SegmentUpload::Accept(const v1::PutRequest& message) {
  if (message.has_terms() || !terms_) KVTRIE_CO_RETURN_IF_ERROR(Agree(message.terms()));
  for (const v1::Segment& segment : message.opens()) KVTRIE_CO_RETURN_IF_ERROR(Open(segment));
  if (message.withdrawn() > 0) KVTRIE_CO_RETURN_IF_ERROR(Withdraw(message.withdrawn()));
  if (message.has_frame()) KVTRIE_CO_RETURN_IF_ERROR(co_await BeginFrame(message.frame()));
  complete_ = message.complete();
  const ByteSpan data = AsBytes(message.data());
  if (data.size() <= unfilled_.size()) CopyBytes(data, unfilled_.data());
  co_return Filled(data.size());
}

Status SegmentUpload::Filled(size_t bytes) {
  if (bytes > unfilled_.size()) return Invalid("more bytes arrived than their frame announced");
  unfilled_ = unfilled_.subspan(bytes);
  Count(metrics_->received_bytes, bytes);
  if (!frame_ || !unfilled_.empty()) return {};

  const StoredBlob blob = StoredBlob::Frame(part_, frame_->bytes().size());
  const Result<std::optional<bool>> stored = store_->Append(segments_[filling_], blob, std::exchange(frame_, nullptr));
  KVTRIE_RETURN_IF_ERROR(stored.status());
  if (!stored->has_value()) return {};
  if (*stored == false) ++conflicts_;
  segments_[filling_].reset();
  --unfinished_;
  return {};
}

Result<v1::PutResponse> SegmentUpload::Finish() {
  if (frame_ || (unfinished_ > 0 && terms_->write_id == 0)) {
    return Invalid("a segment's parts do not cover its layers and heads");
  }
  if (unfinished_ > 0 && !complete_) return Invalid("the stream ended before it had sent its share");
  finished_ = true;
  v1::PutResponse response;
  response.set_conflicts(conflicts_);
  response.set_declined(declined_);
  return response;
}

Status SegmentUpload::Agree(const v1::WriteTerms& terms) {
  if (terms.model().ByteSizeLong() > kMaxModelLabelBytes) {
    return Invalid("a model's label is past the limit of ", kMaxModelLabelBytes, " bytes");
  }
  if (terms.has_move() && !caller_.HasAny(kIsNode)) {
    metrics_->denied_callers.Increment();
    return Error(Code::kDenied, "only a node may move segments");
  }
  if (terms.hand_off() && terms.write_id() == 0) return Invalid("a hand-off needs a write id");
  if (terms_ && (terms_->write_id != terms.write_id() || terms_->hand_off != terms.hand_off())) {
    return Invalid("a stream belongs to one write");
  }
  terms_ = std::make_shared<const WriteTerms>(
      WriteTerms{.label = ModelLabel::Of(terms.model()),
                 .ttl = store_->TtlFor(terms.ttl_milliseconds(), !terms.has_move()),
                 .write_id = terms.write_id(),
                 .hand_off = terms.hand_off(),
                 .mover_drops = terms.has_move() ? std::optional(terms.move().drops()) : std::nullopt,
                 .salt_tag = terms.salt_tag()});
  if (slot_) return {};
  Result<Admission::Slot> slot =
      admission_->Enter(caller_, terms.hand_off() ? Admission::Kind::kHandOff : Admission::Kind::kWrite);
  KVTRIE_RETURN_IF_ERROR(slot.status());
  slot_ = *std::move(slot);
  return {};
}

Status SegmentUpload::Open(const v1::Segment& segment) {
  constexpr size_t kMaxSegments = kMaxPromptTokens / kLinkTokens;
  if (segments_.size() == kMaxSegments) return Invalid("a stream is past the limit of ", kMaxSegments, " segments");
  const Result<SegmentKey> key = FromWire(segment);
  KVTRIE_RETURN_IF_ERROR(key.status());
  // A writer sends one prompt in order. A mover's segments are of many.
  const EntryId follows = terms_->mover_drops ? kNoEntry : previous_;
  const uint64_t expected_bytes = terms_->hand_off ? segment.expected_bytes() : 0;
  const Result<SharedPendingWrite> pending_write =
      declined_ > 0 ? SharedPendingWrite() : store_->BeginWrite(caller_, *key, terms_, follows, expected_bytes);
  KVTRIE_RETURN_IF_ERROR(pending_write.status());
  if (segments_.emplace_back(*pending_write)) {
    previous_ = segments_.back()->id;
    ++unfinished_;
  } else {
    ++declined_;
  }
  return {};
}

Status SegmentUpload::Withdraw(uint32_t count) {
  if (frame_ || !terms_->hand_off || count > segments_.size())
    return Invalid("only a hand-off withdraws segments, between frames, and no more than it has opened");
  const std::span<SharedPendingWrite> withdrawn = std::span(segments_).last(count);
  store_->Withdraw(caller_, terms_->write_id, withdrawn);
  for (SharedPendingWrite& segment : withdrawn) {
    if (std::exchange(segment, nullptr)) --unfinished_;
  }
  return {};
}

Task<Status> SegmentUpload::BeginFrame(const v1::FrameStart& start) {
  if (frame_ || start.segment() >= segments_.size() || !segments_[start.segment()]) {
    co_return Invalid("a frame began outside a segment, or inside another frame");
  }
  if (start.size() == 0 || start.size() > kMaxFrameBytes) {
    co_return Invalid("a frame of ", start.size(), " bytes is empty or past the limit of ", kMaxFrameBytes);
  }
  filling_ = start.segment();
  part_ = FromWire(start.part());
  const StoredBlob stored = StoredBlob::Frame(part_, start.size());
  const Result<std::shared_ptr<Blob>> blob = co_await store_->Reserve(caller_, *segments_[filling_], stored);
  KVTRIE_CO_RETURN_IF_ERROR(blob.status());
  frame_ = *blob;
  unfilled_ = frame_->bytes();
  co_return Status();
}

ProfileUpload::~ProfileUpload() { store_->Abandon(caller_, {&profile_, 1}); }

Status ProfileUpload::Accept(const v1::PutProfileRequest& message) {
  if (!profile_) KVTRIE_RETURN_IF_ERROR(Begin(message));
  const ByteSpan piece = AsBytes(message.data());
  if (piece.empty() || piece.size() != std::min<uint64_t>(missing_, kPieceBytes)) {
    return Invalid("a profile travels in pieces of ", kPieceBytes, " bytes, up to the size that was announced");
  }
  const StoredBlob stored = {pieces_++, static_cast<uint32_t>(piece.size())};
  const Result<std::shared_ptr<Blob>> blob = SyncWait(store_->Reserve(caller_, *profile_, stored));
  KVTRIE_RETURN_IF_ERROR(blob.status());
  CopyBytes(piece, (*blob)->bytes().data());
  hash_.Add(piece);
  missing_ -= piece.size();
  return store_->Append(profile_, stored, *blob).status();
}

Status ProfileUpload::Finish() {
  if (!profile_ || missing_ > 0) return Invalid("the profile is cut short");
  if (hash_.Finish() != announced_) return Damaged("the profile does not have the hash that was announced");
  return store_->CommitProfile(profile_);
}

Status ProfileUpload::Begin(const v1::PutProfileRequest& message) {
  const Result<Digest> hash = DigestFromWire(message.profile());
  KVTRIE_RETURN_IF_ERROR(hash.status());
  if (message.size() > kMaxProfileBytes) {
    return Invalid("a profile of ", message.size(), " bytes is past the limit of ", kMaxProfileBytes);
  }
  Result<SharedPendingWrite> pending_write = store_->BeginWrite(caller_, *hash, std::make_shared<const WriteTerms>());
  KVTRIE_RETURN_IF_ERROR(pending_write.status());
  profile_ = *std::move(pending_write);
  announced_ = *hash;
  missing_ = message.size();
  return store_->CouldHold(missing_);
}

}  // namespace kvtrie
