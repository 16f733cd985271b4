#include "client/write/put_pipeline.h"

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

PutPipeline::PutPipeline(const PipelineContext& context, std::span<const SegmentWrite> segment_writes,
                         v1::WriteTerms terms, Deadline deadline)
    : context_(&context), segment_writes_(segment_writes), terms_(std::move(terms)), deadline_(deadline) {
  for (size_t index = 0; index < segment_writes.size(); ++index) {
    for (const SharedNode& node : segment_writes[index].targets) node_streams_[node].segment_writes.push_back(index);
    unsent_ += segment_writes[index].pieces.size();
  }
}

void PutPipeline::Fail(const SharedNode& node, Status failure) {
  if (const auto node_stream = node_streams_.find(node); node_stream != node_streams_.end())
    node_stream->second.ending = std::move(failure);
}

// A node that stalls is waited for to the end only if it holds up no other.
std::unique_ptr<PutStream> PutPipeline::NewStream(NodeClient& node) const {
  const Clock::duration left = deadline_ - Clock::now();
  const Clock::duration among_others = std::min(2 * context_->router->lookup_timeout(), left / 2);
  return node.transport().BeginPut(deadline_, node_streams_.size() > 1 ? among_others : left);
}

bool PutPipeline::OpenAll(const NodeStream& node_stream, PutStream& stream) const {
  constexpr int kOpensAtOnce = 1024;
  v1::PutRequest message;
  *message.mutable_terms() = terms_;
  for (const size_t segment_write : node_stream.segment_writes) {
    ToWire(segment_writes_[segment_write].key, *message.add_opens());
    if (message.opens_size() < kOpensAtOnce && segment_write != node_stream.segment_writes.back()) continue;
    if (!stream.Send(std::exchange(message, {}), {})) return false;
  }
  return true;
}

// A node answers only at the end of a stream, so a second, short one opens the same segments. The first is there by
// then, and takes them along if the writer dies.
Status PutPipeline::Announce() {
  std::map<SharedNode, std::unique_ptr<PutStream>> heralds;
  for (auto& [node, node_stream] : node_streams_) {
    if (node_stream.ending) continue;
    node_stream.stream = NewStream(*node);
    node_stream.opened = node_stream.segment_writes.size();
    if (!OpenAll(node_stream, *node_stream.stream)) {
      End(node, node_stream, *node_stream.stream);
    } else if (PutStream& herald = *(heralds[node] = NewStream(*node)); OpenAll(node_stream, herald)) {
      CloseShare(herald);
    }
  }
  for (const auto& [node, herald] : heralds) {
    NodeStream& node_stream = node_streams_.at(node);
    End(node, node_stream, *herald);
    if (node_stream.ending && node_stream.ending->ok()) {
      node_stream.ending.reset();
    } else {
      node_stream.stream.reset();
    }
  }
  return FirstError();
}

Status PutPipeline::Send(Readiness* readiness, BatchEncoder* batches) {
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
Status PutPipeline::SendReady(const Readiness::Layers& before, const Readiness::Layers& now, Window& window) {
  const bool alone = unsent_ == 1 || context_->codec_threads->max_threads() == 1;
  Batch batch;
  for (size_t index = 0; index < segment_writes_.size(); ++index) {
    const bool batched = segment_writes_[index].order.has_value();
    if (!batched) KVTRIE_RETURN_IF_ERROR(Dispatch(std::exchange(batch, {}), alone, window));
    for (const SegmentWrite::Piece& piece : segment_writes_[index].pieces) {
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

Status PutPipeline::Dispatch(Batch batch, bool alone, Window& window) {
  if (batch.pieces.empty()) return {};
  const SegmentWrite& segment_write = segment_writes_[batch.pieces.front().first];
  const bool here =
      alone || (segment_write.order ? !batches_->concurrent() : segment_write.only_copies && window.empty());
  while (here ? !window.empty() : window.full()) KVTRIE_RETURN_IF_ERROR(Forward(window.Pop()));
  if (here) return Forward(Encode(batch));
  // However large they are, two batches may be under way: one for each of the GPU's lanes.
  const uint64_t bytes = segment_write.order ? std::min(batch.raw_bytes, Window::kMaxBytes / 2) : batch.raw_bytes;
  window.Push(bytes, [this, kept = std::move(batch)] { return Encode(kept); });
  return {};
}

std::vector<PutPipeline::Outgoing> PutPipeline::Encode(const Batch& batch) const {
  std::vector<Outgoing> frames;
  const auto [first, first_piece] = batch.pieces.front();
  if (Passed(deadline_)) return {{first, {}, Error(Code::kDeadlineExceeded, "the deadline passed while encoding")}};
  if (!segment_writes_[first].order) {
    frames.push_back({first, first_piece->in_segment, segment_writes_[first].encode(*first_piece)});
    return frames;
  }
  std::vector<FrameOrder> orders;
  orders.reserve(batch.pieces.size());
  for (const auto& [segment_write, piece] : batch.pieces)
    orders.emplace_back(segment_writes_[segment_write].order.value_or(FrameOrder())).part = piece->in_model;
  std::vector<BatchEncoder::Filled> filled = batches_->Encode(orders, deadline_);
  for (size_t index = 0; index < filled.size(); ++index) {
    const auto [segment_write, piece] = batch.pieces[index];
    if (!filled[index].ok()) {
      frames.push_back({segment_write, {}, filled[index].status()});
      break;
    }
    const CacheGroup cache_group = {.layers = {piece->in_model.layer_begin - piece->in_segment.layer_begin}};
    for (BatchEncoder::Made& made : *filled[index])
      frames.push_back({segment_write, cache_group.InSegment(made.part), std::move(made.frame)});
  }
  return frames;
}

Status PutPipeline::Forward(const std::vector<Outgoing>& frames) {
  for (const Outgoing& outgoing : frames) KVTRIE_RETURN_IF_ERROR(Forward(outgoing));
  return {};
}

Status PutPipeline::Forward(const Outgoing& outgoing) {
  KVTRIE_RETURN_IF_ERROR(outgoing.frame.status());
  const SegmentWrite& segment_write = segment_writes_[outgoing.segment_write];
  for (const SharedNode& node : segment_write.targets) {
    NodeStream& node_stream = node_streams_.at(node);
    if (node_stream.ending) continue;
    v1::PutRequest header;
    if (!node_stream.stream) {
      node_stream.stream = NewStream(*node);
      *header.mutable_terms() = terms_;
    }
    const auto segment = std::ranges::lower_bound(node_stream.segment_writes, outgoing.segment_write) -
                         node_stream.segment_writes.begin();
    if (std::cmp_equal(segment, node_stream.opened)) {
      ToWire(segment_write.key, *header.add_opens());
      ++node_stream.opened;
    }
    header.mutable_frame()->set_segment(static_cast<uint32_t>(segment));
    ToWire(outgoing.part, *header.mutable_frame()->mutable_part());
    header.mutable_frame()->set_size(outgoing.frame->size());
    if (node_stream.stream->Send(header, *outgoing.frame)) {
      bytes_ += outgoing.frame->size();
    } else {
      End(node, node_stream, *node_stream.stream);
    }
  }
  return ErrorOf(segment_write);
}

Status PutPipeline::Finish() {
  for (auto& [node, node_stream] : node_streams_) {
    if (node_stream.ending || !node_stream.stream) continue;
    terms_.write_id() != 0 && sent_all_ ? CloseShare(*node_stream.stream) : node_stream.stream->Close();
  }
  for (auto& [node, node_stream] : node_streams_) {
    if (!node_stream.ending && node_stream.stream) End(node, node_stream, *node_stream.stream);
  }
  KVTRIE_RETURN_IF_ERROR(FirstError());

  Repairs repairs;
  for (const SegmentWrite& segment_write : segment_writes_) {
    const auto has_it = [this](const SharedNode& node) {
      return node_streams_.at(node).ending.value_or(Status()).ok();
    };
    if (segment_write.leaves_replicas_out || !std::ranges::all_of(segment_write.targets, has_it)) {
      repairs.Add(*std::ranges::find_if(segment_write.targets, has_it), segment_write.key.path);
    }
  }
  Count(*context_->counters->repairs, repairs.Send());
  return {};
}

void PutPipeline::End(const SharedNode& node, NodeStream& node_stream, PutStream& stream) {
  const Result<v1::PutResponse> answer = stream.Finish();
  node_stream.ending = answer.status();
  // A joint write's segment is in conflict only if others hold all of its tokens.
  if (answer.ok() && answer->conflicts() > 0 && terms_.write_id() == 0) {
    node_stream.ending = Error(Code::kNotFound, "other writers kept changing this prefix");
  }
  if (!Passed(deadline_)) node->NoteFailure(answer.status());
}

Status PutPipeline::ErrorOf(const SegmentWrite& segment_write) const {
  Status error;
  for (const SharedNode& node : segment_write.targets) {
    const std::optional<Status>& ending = node_streams_.at(node).ending;
    if (!ending || ending->ok()) return {};
    if (error.code() != Code::kNotFound) error = *ending;  // That one is worth another try.
  }
  return error;
}

Status PutPipeline::FirstError() const {
  for (const SegmentWrite& segment_write : segment_writes_) KVTRIE_RETURN_IF_ERROR(ErrorOf(segment_write));
  return {};
}

}  // namespace kvtrie
