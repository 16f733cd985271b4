#include "client/write/shipment.h"

#include <algorithm>
#include <utility>

#include "client/core/prompt_keys.h"
#include "common/rpc/wire.h"

namespace kvtrie {
namespace {

// A node cannot otherwise tell the end of a joint write's stream from the death of its writer.
void CloseShare(PutStream& stream) {
  v1::PutRequest last;
  last.set_complete(true);
  if (stream.Send(last, {})) stream.Close();
}

}  // namespace

Shipment::Shipment(const PipelineContext& context, std::span<const Parcel> parcels, v1::WriteTerms terms,
                   Deadline deadline)
    : context_(&context), parcels_(parcels), terms_(std::move(terms)), deadline_(deadline) {
  for (size_t index = 0; index < parcels.size(); ++index) {
    for (const SharedLink& node : parcels[index].targets) outlets_[node].parcels.push_back(index);
    unsent_ += parcels[index].pieces.size();
  }
}

void Shipment::Fail(const SharedLink& node, Status failure) {
  if (const auto outlet = outlets_.find(node); outlet != outlets_.end()) outlet->second.ending = std::move(failure);
}

// A node that stalls is waited for to the end only if it holds up no other.
std::unique_ptr<PutStream> Shipment::NewStream(NodeLink& node) const {
  const Clock::duration left = deadline_ - Clock::now();
  const Clock::duration among_others = std::min(2 * context_->router->lookup_timeout(), left / 2);
  return node.transport().BeginPut(deadline_, outlets_.size() > 1 ? among_others : left);
}

bool Shipment::OpenAll(const Outlet& outlet, PutStream& stream) const {
  constexpr int kOpensAtOnce = 1024;
  v1::PutRequest message;
  *message.mutable_terms() = terms_;
  for (const size_t parcel : outlet.parcels) {
    ToWire(parcels_[parcel].key, *message.add_opens());
    if (message.opens_size() < kOpensAtOnce && parcel != outlet.parcels.back()) continue;
    if (!stream.Send(std::exchange(message, {}), {})) return false;
  }
  return true;
}

// A node answers only at the end of a stream, so a second, short one opens the same segments. The first is there by
// then, and takes them along if the writer dies.
Status Shipment::Announce() {
  std::map<SharedLink, std::unique_ptr<PutStream>> heralds;
  for (auto& [node, outlet] : outlets_) {
    if (outlet.ending) continue;
    outlet.stream = NewStream(*node);
    outlet.opened = outlet.parcels.size();
    if (!OpenAll(outlet, *outlet.stream)) {
      End(node, outlet, *outlet.stream);
    } else if (PutStream& herald = *(heralds[node] = NewStream(*node)); OpenAll(outlet, herald)) {
      CloseShare(herald);
    }
  }
  for (const auto& [node, herald] : heralds) {
    Outlet& outlet = outlets_.at(node);
    End(node, outlet, *herald);
    if (outlet.ending && outlet.ending->ok()) {
      outlet.ending.reset();
    } else {
      outlet.stream.reset();
    }
  }
  return FirstTrouble();
}

Status Shipment::Send(Readiness* readiness, BatchEncoder* batches) {
  batches_ = batches;
  Window window(*context_->codec_threads,
                terms_.hand_off() ? ThreadPool::Urgency::kUrgent : ThreadPool::Urgency::kUsual, deadline_);
  for (Readiness::Layers seen; unsent_ > 0;) {
    const Result<Readiness::Layers> ready =
        readiness != nullptr ? readiness->AwaitMore(seen, deadline_) : ~Readiness::Layers();
    KVTRIE_RETURN_IF_ERROR(ready.status());
    KVTRIE_RETURN_IF_ERROR(SendReady(seen, *ready, window));
    seen = *ready;
  }
  sent_all_ = true;
  return {};
}

// In the order of the segments, so that each is whole before the one that continues it.
Status Shipment::SendReady(const Readiness::Layers& before, const Readiness::Layers& now, Window& window) {
  const bool alone = unsent_ == 1 || context_->codec_threads->max_threads() == 1;
  Batch batch;
  for (size_t index = 0; index < parcels_.size(); ++index) {
    const bool batched = parcels_[index].order.has_value();
    if (!batched) KVTRIE_RETURN_IF_ERROR(Dispatch(std::exchange(batch, {}), alone, window));
    for (const Parcel::Piece& piece : parcels_[index].pieces) {
      if (Readiness::Covers(before, piece.in_model) || !Readiness::Covers(now, piece.in_model)) continue;
      --unsent_;
      batch.pieces.emplace_back(index, &piece);
      batch.raw_bytes += piece.raw_bytes;
      if (!batched || batch.raw_bytes >= batches_->batch_bytes())
        KVTRIE_RETURN_IF_ERROR(Dispatch(std::exchange(batch, {}), alone, window));
    }
  }
  KVTRIE_RETURN_IF_ERROR(Dispatch(std::move(batch), alone, window));
  while (!window.empty()) KVTRIE_RETURN_IF_ERROR(Forward(window.Pop()));
  return {};
}

Status Shipment::Dispatch(Batch batch, bool alone, Window& window) {
  if (batch.pieces.empty()) return {};
  const Parcel& parcel = parcels_[batch.pieces.front().first];
  const bool here = alone || (parcel.order ? !batches_->concurrent() : parcel.only_copies && window.empty());
  while (here ? !window.empty() : window.full()) KVTRIE_RETURN_IF_ERROR(Forward(window.Pop()));
  if (here) return Forward(Encode(batch));
  // However large they are, two batches may be under way: one for each of the GPU's lanes.
  const uint64_t bytes = parcel.order ? std::min(batch.raw_bytes, Window::kMaxBytes / 2) : batch.raw_bytes;
  window.Push(bytes, [this, kept = std::move(batch)] { return Encode(kept); });
  return {};
}

std::vector<Shipment::Outgoing> Shipment::Encode(const Batch& batch) const {
  std::vector<Outgoing> frames;
  const auto [first, first_piece] = batch.pieces.front();
  if (Passed(deadline_)) return {{first, {}, Error(Code::kDeadlineExceeded, "the deadline passed while encoding")}};
  if (!parcels_[first].order) {
    frames.push_back({first, first_piece->in_segment, parcels_[first].encode(*first_piece)});
    return frames;
  }
  std::vector<FrameOrder> orders;
  orders.reserve(batch.pieces.size());
  for (const auto& [parcel, piece] : batch.pieces)
    orders.emplace_back(parcels_[parcel].order.value_or(FrameOrder())).part = piece->in_model;
  std::vector<BatchEncoder::Filled> filled = batches_->Encode(orders, deadline_);
  for (size_t index = 0; index < filled.size(); ++index) {
    const auto [parcel, piece] = batch.pieces[index];
    if (!filled[index].ok()) {
      frames.push_back({parcel, {}, filled[index].status()});
      break;
    }
    const Strand strand = {.layers = {piece->in_model.layer_begin - piece->in_segment.layer_begin}};
    for (BatchEncoder::Made& made : *filled[index])
      frames.push_back({parcel, strand.InSegment(made.part), std::move(made.frame)});
  }
  return frames;
}

Status Shipment::Forward(const std::vector<Outgoing>& frames) {
  for (const Outgoing& outgoing : frames) KVTRIE_RETURN_IF_ERROR(Forward(outgoing));
  return {};
}

Status Shipment::Forward(const Outgoing& outgoing) {
  KVTRIE_RETURN_IF_ERROR(outgoing.frame.status());
  const Parcel& parcel = parcels_[outgoing.parcel];
  for (const SharedLink& node : parcel.targets) {
    Outlet& outlet = outlets_.at(node);
    if (outlet.ending) continue;
    v1::PutRequest header;
    if (!outlet.stream) {
      outlet.stream = NewStream(*node);
      *header.mutable_terms() = terms_;
    }
    const auto segment = std::ranges::lower_bound(outlet.parcels, outgoing.parcel) - outlet.parcels.begin();
    if (std::cmp_equal(segment, outlet.opened)) {
      ToWire(parcel.key, *header.add_opens());
      ++outlet.opened;
    }
    header.mutable_frame()->set_segment(static_cast<uint32_t>(segment));
    ToWire(outgoing.part, *header.mutable_frame()->mutable_part());
    header.mutable_frame()->set_size(outgoing.frame->size());
    if (outlet.stream->Send(header, *outgoing.frame)) {
      bytes_ += outgoing.frame->size();
    } else {
      End(node, outlet, *outlet.stream);
    }
  }
  return TroubleOf(parcel);
}

Status Shipment::Finish() {
  for (auto& [node, outlet] : outlets_) {
    if (outlet.ending || !outlet.stream) continue;
    terms_.write_id() != 0 && sent_all_ ? CloseShare(*outlet.stream) : outlet.stream->Close();
  }
  for (auto& [node, outlet] : outlets_) {
    if (!outlet.ending && outlet.stream) End(node, outlet, *outlet.stream);
  }
  KVTRIE_RETURN_IF_ERROR(FirstTrouble());

  Repairs repairs;
  for (const Parcel& parcel : parcels_) {
    const auto has_it = [this](const SharedLink& node) { return outlets_.at(node).ending.value_or(Status()).ok(); };
    if (parcel.leaves_replicas_out || !std::ranges::all_of(parcel.targets, has_it)) {
      repairs.Add(*std::ranges::find_if(parcel.targets, has_it), parcel.key.path);
    }
  }
  Count(*context_->counters->repairs, repairs.Send());
  return {};
}

void Shipment::End(const SharedLink& node, Outlet& outlet, PutStream& stream) {
  const Result<v1::PutResponse> answer = stream.Finish();
  outlet.ending = answer.status();
  // A joint write's segment is in conflict only if others hold all of its tokens.
  if (answer.ok() && answer->conflicts() > 0 && terms_.write_id() == 0) {
    outlet.ending = Error(Code::kNotFound, "other writers kept changing this prefix");
  }
  if (!Passed(deadline_)) node->NoteFailure(answer.status());
}

Status Shipment::TroubleOf(const Parcel& parcel) const {
  Status trouble;
  for (const SharedLink& node : parcel.targets) {
    const std::optional<Status>& ending = outlets_.at(node).ending;
    if (!ending || ending->ok()) return {};
    if (trouble.code() != Code::kNotFound) trouble = *ending;  // That one is worth another try.
  }
  return trouble;
}

Status Shipment::FirstTrouble() const {
  for (const Parcel& parcel : parcels_) KVTRIE_RETURN_IF_ERROR(TroubleOf(parcel));
  return {};
}

}  // namespace kvtrie
