#include "client/write/put_pipeline.h"

#include <algorithm>
#include <utility>

#include "client/core/prompt_keys.h"
#include "common/buffer/buffer_pool.h"
#include "kernels/parallel/accelerator.h"

namespace kvtrie {
namespace {

// However large they are, one batch may be under way for each of the GPU's lanes.
constexpr uint64_t kMostBytesOfBatch = TaskWindow<int>::kMaxBytes / kMostLanes;

constexpr uint64_t kLargestGrant = TaskWindow<int>::kMaxBytes / 2;

// After encoding this much itself, a put lets the event loop's other work run.
constexpr uint64_t kBytesInTurn = uint64_t{256} * 1024;

}  // namespace

PutPipeline::PutPipeline(const PipelineContext& context, std::span<const SegmentWrite> segment_writes,
                         ReplicaStreams& streams, FrameSupply supply, Deadline deadline)
    : context_(&context),
      segment_writes_(segment_writes),
      streams_(&streams),
      supply_(supply),
      deadline_(deadline),
      window_(*context.codec_threads,
              supply.readiness != nullptr ? ThreadPool::Urgency::kUrgent : ThreadPool::Urgency::kUsual, deadline) {}

Task<Status> PutPipeline::Run() {
  Status sent = co_await SendAll();
  co_await window_.Cancel();
  if (sent.code() == Code::kDeadlineExceeded) co_return sent;
  Status finished = co_await streams_->Finish(sent.ok());
  co_return sent.ok() ? finished : sent;
}

// A hand-off that waits for its next layer holds no frames, and none of the budget.
Task<Status> PutPipeline::SendAll() {
  size_t unsent = 0;
  for (const SegmentWrite& segment_write : segment_writes_) unsent += segment_write.pieces.size();
  for (Readiness::Layers seen; unsent > 0;) {
    Result<Readiness::Layers> ready = ~Readiness::Layers();
    if (supply_.readiness != nullptr) ready = co_await supply_.readiness->AwaitMore(seen, deadline_);
    KVTRIE_CO_RETURN_IF_ERROR(ready.status());
    // In the order of the segments, so that each is whole before the one that continues it.
    Pieces pieces;
    for (size_t index = 0; index < segment_writes_.size(); ++index) {
      for (const SegmentWrite::Piece& piece : segment_writes_[index].pieces) {
        if (!Readiness::Covers(seen, piece.in_model) && Readiness::Covers(*ready, piece.in_model))
          pieces.emplace_back(index, &piece);
      }
    }
    seen = *ready;
    unsent -= pieces.size();
    KVTRIE_CO_RETURN_IF_ERROR(co_await SendReady(pieces));
    if (unsent == 0) break;
    KVTRIE_CO_RETURN_IF_ERROR(co_await streams_->Flush());
    grant_.reset();
  }
  co_return Status();
}

Task<Status> PutPipeline::SendReady(const Pieces& pieces) {
  uint64_t raw_bytes = 0;
  for (const auto& [index, piece] : pieces) raw_bytes += piece->raw_bytes;
  if (supply_.budget != nullptr && raw_bytes > 0) {
    const std::stop_token cancel = supply_.readiness != nullptr ? supply_.readiness->stop_token() : std::stop_token();
    const Result<ByteBudget::Grant> grant =
        co_await supply_.budget->Take(std::min(raw_bytes, kLargestGrant), deadline_, cancel);
    if (cancel.stop_requested()) co_return Readiness::GivenUp();
    KVTRIE_CO_RETURN_IF_ERROR(grant.status());
    grant_ = *grant;
  }
  for (auto next = pieces.begin(); next != pieces.end();) {
    Pieces batch;
    uint64_t batch_bytes = 0;
    do {
      batch_bytes += batch.emplace_back(*next++).second->raw_bytes;
    } while (next != pieces.end() && !batch.front().second->make && !next->second->make &&
             batch_bytes < supply_.encoder->batch_bytes());
    KVTRIE_CO_RETURN_IF_ERROR(co_await Dispatch(std::move(batch), batch_bytes));
  }
  co_return co_await Drain(true);
}

Task<Status> PutPipeline::Dispatch(Pieces batch, uint64_t raw_bytes) {
  const bool here = batch.front().second->make ? window_.empty() : supply_.encoder->runs_inline();
  KVTRIE_CO_RETURN_IF_ERROR(co_await Drain(here));
  if (here) {
    KVTRIE_CO_RETURN_IF_ERROR(co_await Forward(Encode(batch)));
    bytes_in_turn_ += raw_bytes;
    if (bytes_in_turn_ < kBytesInTurn) co_return Status();
    bytes_in_turn_ = 0;
    co_await EventLoop::Yield();
  } else {
    window_.Push(std::min(raw_bytes, kMostBytesOfBatch), [this, kept = std::move(batch)] { return Encode(kept); });
  }
  co_return Status();
}

Task<Status> PutPipeline::Drain(bool wholly) {
  while (wholly ? !window_.empty() : window_.full()) {
    Frames frames = co_await window_.Pop();
    KVTRIE_CO_RETURN_IF_ERROR(co_await Forward(std::move(frames)));
  }
  co_return Status();
}

Task<Status> PutPipeline::Forward(Frames frames) {
  for (Outgoing& outgoing : frames) {
    KVTRIE_CO_RETURN_IF_ERROR(outgoing.frame.status());
    const SharedBytes frame = *std::move(outgoing.frame);
    KVTRIE_CO_RETURN_IF_ERROR(co_await streams_->Send(outgoing.segment_write, outgoing.part, frame));
  }
  co_return Status();
}

PutPipeline::Frames PutPipeline::Encode(const Pieces& batch) const {
  Frames frames;
  const auto [first, first_piece] = batch.front();
  if (Passed(deadline_)) return {{first, {}, Error(Code::kDeadlineExceeded, "the deadline passed while encoding")}};
  if (first_piece->make) {
    frames.push_back({first, first_piece->in_segment, ShareBuffer(first_piece->make())});
    return frames;
  }
  std::vector<FrameOrder> orders;
  orders.reserve(batch.size());
  for (const auto& [segment_write, piece] : batch) {
    orders.emplace_back(segment_writes_[segment_write].order).part = piece->in_model;
    orders.back().urgent = supply_.readiness != nullptr;
  }
  std::vector<BatchEncoder::Filled> filled = supply_.encoder->Encode(orders, deadline_);
  for (size_t index = 0; index < filled.size(); ++index) {
    const auto [segment_write, piece] = batch[index];
    if (!filled[index].ok()) {
      frames.push_back({segment_write, {}, filled[index].status()});
      break;
    }
    const CacheGroup cache_group = {.layers = {piece->in_model.layer_begin - piece->in_segment.layer_begin}};
    uint64_t frame_bytes = 0;
    for (BatchEncoder::Made& made : *filled[index]) {
      frame_bytes += made.frame.bytes.span.size();
      frames.push_back({segment_write, cache_group.InSegment(made.part), std::move(made.frame.bytes)});
    }
    if (orders[index].range.size() == kBlockTokens) context_->size_ratio->Note(piece->raw_bytes, frame_bytes);
  }
  return frames;
}

Task<Outcome> SendWithoutKv(const PipelineContext& context, std::span<const SegmentWrite> segment_writes,
                            v1::WriteTerms terms, Deadline deadline, ByteBudget* budget) {
  ReplicaStreams streams(context, segment_writes, std::move(terms), deadline);
  PutPipeline pipeline(context, segment_writes, streams, {.budget = budget}, deadline);
  Status reason = co_await pipeline.Run();
  co_return Outcome{.bytes = streams.bytes(), .reason = std::move(reason)};
}

v1::WriteTerms TermsOf(const PipelineContext& context, std::chrono::milliseconds ttl, SaltTag salt_tag) {
  v1::WriteTerms terms;
  *terms.mutable_model() = context.label;
  terms.set_ttl_milliseconds(static_cast<uint64_t>(ttl.count()));
  terms.set_salt_tag(salt_tag);
  return terms;
}

}  // namespace kvtrie
