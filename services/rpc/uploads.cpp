#include "services/rpc/uploads.h"

#include <algorithm>
#include <utility>

#include "common/net/wire.h"

namespace kvtrie {
namespace {

// Every layer, at a tensor-parallel width of eight.
constexpr size_t kMaxParts = size_t{8} * kMaxLayers;

}  // namespace

Status SegmentUpload::Accept(const v1::PutRequest& message) {
  if (message.has_segment()) KVTRIE_RETURN_IF_ERROR(BeginSegment(message.segment()));
  if (message.has_frame()) KVTRIE_RETURN_IF_ERROR(BeginFrame(message.frame()));
  if (message.data().size() > unfilled_.size()) return Invalid("more bytes arrived than their frame announced");
  std::ranges::copy(AsBytes(message.data()), unfilled_.begin());
  unfilled_ = unfilled_.subspan(message.data().size());
  return frame_ && unfilled_.empty() ? EndFrame() : Status();
}

Status SegmentUpload::Finish() const {
  return write_ ? Invalid("a segment's parts do not cover its layers and heads") : Status();
}

Status SegmentUpload::BeginSegment(const v1::Segment& segment) {
  KVTRIE_RETURN_IF_ERROR(Finish());
  Result<SegmentKey> key = FromWire(segment);
  KVTRIE_RETURN_IF_ERROR(key.status());
  coverage_ = Coverage(key->whole);
  Result<std::unique_ptr<CacheStore::Write>> write = store_->BeginWrite(caller_, *std::move(key));
  KVTRIE_RETURN_IF_ERROR(write.status());
  write_ = *std::move(write);
  return {};
}

Status SegmentUpload::BeginFrame(const v1::FrameStart& start) {
  if (!write_ || frame_) return Invalid("a frame began outside a segment, or inside another frame");
  if (start.size() == 0 || start.size() > kMaxFrameBytes) {
    return Invalid("a frame of ", start.size(), " bytes is empty or past the limit of ", kMaxFrameBytes);
  }
  if (parts_.size() == kMaxParts) return Invalid("a segment is past the limit of ", kMaxParts, " parts");
  parts_.push_back(FromWire(start.part()));
  if (!coverage_.Add(parts_.back())) return Invalid("a part is empty, lies outside its segment or overlaps another");
  Result<std::shared_ptr<Blob>> blob = write_->Reserve(start.size());
  KVTRIE_RETURN_IF_ERROR(blob.status());
  frame_ = *std::move(blob);
  unfilled_ = frame_->bytes();
  return {};
}

Status SegmentUpload::EndFrame() {
  write_->Append(std::exchange(frame_, nullptr));
  if (!coverage_.complete()) return {};
  const Result<bool> stored = std::exchange(write_, nullptr)->Commit(std::exchange(parts_, {}));
  if (stored.ok() && !*stored) ++conflicts_;
  return stored.status();
}

Status ProfileUpload::Accept(const v1::PutProfileRequest& message) {
  if (!write_) KVTRIE_RETURN_IF_ERROR(Begin(message));
  const ByteSpan piece = AsBytes(message.data());
  if (piece.empty() || piece.size() != std::min<uint64_t>(missing_, kPieceBytes)) {
    return Invalid("a profile travels in pieces of ", kPieceBytes, " bytes, up to the size that was announced");
  }
  const Result<std::shared_ptr<Blob>> blob = write_->Reserve(piece.size());
  KVTRIE_RETURN_IF_ERROR(blob.status());
  std::ranges::copy(piece, (*blob)->bytes().begin());
  write_->Append(*blob);
  hash_.Add(piece);
  missing_ -= piece.size();
  return {};
}

Status ProfileUpload::Finish() {
  if (!write_ || missing_ > 0) return Invalid("the profile is cut short");
  if (hash_.Finish() != announced_) return Damaged("the profile does not have the hash that was announced");
  return write_->Commit({}).status();
}

Status ProfileUpload::Begin(const v1::PutProfileRequest& message) {
  const Result<Digest> hash = DigestFromWire(message.profile());
  KVTRIE_RETURN_IF_ERROR(hash.status());
  if (message.size() > kMaxProfileBytes) {
    return Invalid("a profile of ", message.size(), " bytes is past the limit of ", kMaxProfileBytes);
  }
  Result<std::unique_ptr<CacheStore::Write>> write = store_->BeginWrite(caller_, *hash);
  KVTRIE_RETURN_IF_ERROR(write.status());
  write_ = *std::move(write);
  announced_ = *hash;
  missing_ = message.size();
  return write_->CouldHold(missing_);
}

}  // namespace kvtrie
