#include "client/write/replica_streams.h"

#include <algorithm>
#include <utility>

#include "client/lookup/router.h"
#include "common/rpc/wire.h"

namespace kvtrie {
namespace {

// For each node. The connection's own buffers come on top.
constexpr uint64_t kMaxBacklogBytes = 2 * kMiB;

// A node cannot otherwise tell the end of a joint write's stream from the death of its writer.
void CloseShare(PutStream& stream) {
  v1::PutRequest last;
  last.set_complete(true);
  stream.Send(std::move(last), {});
  stream.Close();
}

}  // namespace

bool ReplicaStreams::NodeStream::Takes(size_t segment_write) const {
  return !failed() && (declined == 0 || segment_write < segment_writes[segment_writes.size() - declined]);
}

ReplicaStreams::ReplicaStreams(const PipelineContext& context, std::span<const SegmentWrite> segment_writes,
                               v1::WriteTerms terms, Deadline deadline, const Readiness* readiness)
    : context_(&context),
      readiness_(readiness),
      segment_writes_(segment_writes),
      kept_(segment_writes.size()),
      terms_(std::move(terms)),
      deadline_(deadline),
      changed_(readiness != nullptr ? readiness->changed() : std::make_shared<Signal>()) {
  for (size_t index = 0; index < segment_writes.size(); ++index) {
    for (const SharedNode& node : segment_writes[index].targets) node_streams_[node].segment_writes.push_back(index);
  }
  for (auto& [node, node_stream] : node_streams_) {
    node_stream.node = node;
    node->transport().PreparePut({.deadline = deadline, .hand_off = terms_.hand_off()});
  }
}

void ReplicaStreams::Fail(const SharedNode& node, Status failure) {
  const auto found = node_streams_.find(node);
  if (found == node_streams_.end()) return;
  found->second.ending = std::move(failure);
  found->second.behind = false;
  found->second.stream.reset();  // The node then drops what was announced.
}

PutOptions ReplicaStreams::OptionsFor(const NodeStream& node_stream) const {
  return {deadline_, terms_.hand_off(), Dispensable(node_stream) ? After(GraceOf(node_stream)) : Deadline::max(),
          changed_};
}

void ReplicaStreams::AddOpen(size_t segment_write, v1::PutRequest& message) const {
  v1::Segment& segment = *message.add_opens();
  ToWire(segment_writes_[segment_write].key, segment);
  if (terms_.hand_off()) segment.set_expected_bytes(segment_writes_[segment_write].expected_bytes);
}

void ReplicaStreams::OpenAll(const NodeStream& node_stream, PutStream& stream) const {
  constexpr int kOpensAtOnce = 1024;
  v1::PutRequest message;
  *message.mutable_terms() = terms_;
  for (const size_t segment_write : node_stream.segment_writes) {
    AddOpen(segment_write, message);
    if (message.opens_size() == kOpensAtOnce || segment_write == node_stream.segment_writes.back())
      stream.Send(std::exchange(message, {}), {});
  }
}

// A node answers only at the end of a stream, so a second, short one opens the same segments. The first is there by
// then, and takes them along if the writer dies.
Task<Result<size_t>> ReplicaStreams::Announce() {
  for (auto& [node, node_stream] : node_streams_) {
    if (node_stream.ending) continue;
    const PutOptions options = OptionsFor(node_stream);
    node_stream.stream = co_await node->transport().BeginPut(options);
    node_stream.opened = node_stream.segment_writes.size();
    OpenAll(node_stream, *node_stream.stream);
    node_stream.announcement = co_await node->transport().BeginPut(options);
    OpenAll(node_stream, *node_stream.announcement);
    CloseShare(*node_stream.announcement);
  }
  co_await Await(Goal::kAnnounced);
  KVTRIE_CO_RETURN_IF_ERROR(FirstError());
  co_return Cut();
}

// Nothing past a segment that no replica has room for could be read, so the other nodes are spared it.
size_t ReplicaStreams::Cut() {
  const auto is_taken = [this](size_t index) {
    return std::ranges::any_of(segment_writes_[index].targets,
                               [&](const SharedNode& node) { return node_streams_.at(node).Takes(index); });
  };
  cut_made_ = true;
  for (kept_ = 0; kept_ < segment_writes_.size() && is_taken(kept_);) ++kept_;
  for (auto& [node, node_stream] : node_streams_) {
    const auto past = static_cast<size_t>(node_stream.segment_writes.end() -
                                          std::ranges::lower_bound(node_stream.segment_writes, kept_));
    if (node_stream.ending || past <= node_stream.declined) continue;
    v1::PutRequest message;
    message.set_withdrawn(static_cast<uint32_t>(node_stream.declined = past));
    node_stream.stream->Send(std::move(message), {});
  }
  return kept_;
}

Task<Status> ReplicaStreams::Send(size_t segment_write, Part part, const SharedBytes& frame) {
  for (const SharedNode& node : segment_writes_[segment_write].targets) {
    NodeStream& node_stream = node_streams_.at(node);
    if (!node_stream.Takes(segment_write)) continue;
    v1::PutRequest header;
    if (!node_stream.stream) {
      const PutOptions options = OptionsFor(node_stream);
      node_stream.stream = co_await node->transport().BeginPut(options);
      *header.mutable_terms() = terms_;
    }
    const auto segment =
        std::ranges::lower_bound(node_stream.segment_writes, segment_write) - node_stream.segment_writes.begin();
    if (std::cmp_equal(segment, node_stream.opened)) {
      AddOpen(segment_write, header);
      ++node_stream.opened;
    }
    header.mutable_frame()->set_segment(static_cast<uint32_t>(segment));
    ToWire(part, *header.mutable_frame()->mutable_part());
    header.mutable_frame()->set_size(frame.span.size());
    node_stream.stream->Send(std::move(header), frame);
    bytes_ += frame.span.size();
  }
  co_await Await(Goal::kHasRoom);
  co_return ErrorOf(segment_write);
}

Task<Status> ReplicaStreams::Flush() {
  co_await Await(Goal::kFlushed);
  co_return FirstError();
}

Task<Status> ReplicaStreams::Finish(bool sent_all) {
  for (auto& [node, node_stream] : node_streams_) {
    if (!node_stream.stream) continue;
    terms_.write_id() != 0 && sent_all ? CloseShare(*node_stream.stream) : node_stream.stream->Close();
  }
  co_await Await(Goal::kEnded);
  KVTRIE_CO_RETURN_IF_ERROR(FirstError());

  Repairs repairs;
  for (size_t index = 0; index < kept_; ++index) {
    const SegmentWrite& segment_write = segment_writes_[index];
    const auto has_it = [&](const SharedNode& node) { return node_streams_.at(node).Takes(index); };
    const auto failed = [this](const SharedNode& node) { return node_streams_.at(node).failed(); };
    const auto source = std::ranges::find_if(segment_write.targets, has_it);
    if (source != segment_write.targets.end() &&
        (segment_write.leaves_replicas_out || std::ranges::any_of(segment_write.targets, failed)))
      repairs.Add(*source, segment_write.key.path);
  }
  Count(*context_->counters->repairs, repairs.Send());
  co_return Status();
}

// A node that stalls is waited for to the end only if the write has no other.
Task<> ReplicaStreams::Await(Goal goal) {
  const Clock::time_point began = Clock::now();
  const Clock::duration left = deadline_ - began;
  const Clock::duration longest =
      node_streams_.size() > 1 ? std::min(2 * context_->router->lookup_timeout(), left / 2) : left;
  for (auto& [node, node_stream] : node_streams_) node_stream.moved = began;
  for (Clock::time_point others_done = began;;) {
    for (auto& [node, node_stream] : node_streams_) {
      const bool was_behind = node_stream.behind;
      Poll(node_stream, goal);
      if (was_behind && !node_stream.behind) others_done = Clock::now();
    }
    // Where all are slow, as under overload, one gets half as long again as the others took.
    const Clock::time_point in_step_until = others_done + (others_done - began) / 2;
    std::optional<Deadline> look_again;
    for (auto& [node, node_stream] : node_streams_) {
      if (!node_stream.behind) continue;
      const Deadline due = EndIfOverdue(node_stream, longest, in_step_until);
      if (node_stream.behind) look_again = std::min(look_again.value_or(due), due);
    }
    if (!look_again) co_return;
    co_await changed_->Wait(*look_again);
  }
}

Deadline ReplicaStreams::EndIfOverdue(NodeStream& node_stream, Clock::duration longest,
                                      Clock::time_point in_step_until) {
  NodeClient& node = *node_stream.node;
  const bool cancelled = readiness_ != nullptr && readiness_->cancelled();
  const Deadline stalled =
      node_stream.moved + std::min(cancelled ? node.grace() : longest, deadline_ - node_stream.moved);
  const Deadline outrun =
      Dispensable(node_stream) ? std::max(node_stream.moved, in_step_until) + GraceOf(node_stream) : Deadline::max();
  if (Passed(stalled) && cancelled) {
    End(node_stream, Readiness::GivenUp());
  } else if (Passed(stalled)) {
    End(node_stream, Error(Code::kDeadlineExceeded, node.address(), ": it has stopped taking the write"));
  } else if (Passed(outrun)) {
    node.NoteSlow();
    context_->counters->dropped_replicas->Increment();
    End(node_stream, Error(Code::kExhausted, node.address(), ": it is slower than its replicas"));
  }
  return std::min(stalled, outrun);
}

void ReplicaStreams::Poll(NodeStream& node_stream, Goal goal) {
  if (!node_stream.stream) return;
  const PutStream::Progress progress = node_stream.stream->progress();
  if (std::exchange(node_stream.written, progress.written) != progress.written) node_stream.moved = Clock::now();
  std::optional<Result<v1::PutResponse>> ending = progress.ending;
  if (!ending && node_stream.announcement) {
    ending = node_stream.announcement->progress().ending;
    if (ending && ending->ok()) {
      node_stream.declined = std::min<size_t>((*ending)->declined(), node_stream.segment_writes.size());
      node_stream.announcement.reset();
      ending.reset();
    }
  }
  node_stream.behind = goal == Goal::kEnded || node_stream.announcement ||
                       (goal != Goal::kAnnounced && progress.backlog > (goal == Goal::kHasRoom ? kMaxBacklogBytes : 0));
  if (ending) End(node_stream, *ending);
}

void ReplicaStreams::End(NodeStream& node_stream, const Result<v1::PutResponse>& answer) {
  node_stream.ending = answer.status();
  // A joint write's segment is in conflict only if others hold all of its tokens.
  if (answer.ok() && answer->conflicts() > 0 && terms_.write_id() == 0)
    node_stream.ending = Error(Code::kNotFound, "other writers kept changing this prefix");
  if (!Passed(deadline_)) node_stream.node->NoteFailure(answer.status());
  node_stream.behind = false;
  node_stream.announcement.reset();
  node_stream.stream.reset();
}

bool ReplicaStreams::Dispensable(const NodeStream& node_stream) const {
  return std::ranges::all_of(node_stream.segment_writes, [&](size_t index) {
    return index >= kept_ || std::ranges::any_of(segment_writes_[index].targets, [&](const SharedNode& node) {
             const NodeStream& other = node_streams_.at(node);
             return &other != &node_stream && !other.behind && other.Takes(index);
           });
  });
}

// Ranks that each left another replica would leave none whole, so they are slower to do it.
Clock::duration ReplicaStreams::GraceOf(const NodeStream& node_stream) const {
  const Clock::duration usual = node_stream.node->grace();
  if (!node_stream.node->slow()) return usual;
  return std::min<Clock::duration>(usual, std::chrono::milliseconds(context_->shard->whole() ? 2 : 20));
}

Status ReplicaStreams::ErrorOf(size_t segment_write) const {
  Status error;
  for (const SharedNode& node : segment_writes_[segment_write].targets) {
    const NodeStream& node_stream = node_streams_.at(node);
    // One that has declined it counts only until the cut is made.
    if (node_stream.Takes(segment_write) || (!node_stream.failed() && !cut_made_)) return {};
    if (error.code() != Code::kNotFound && node_stream.failed())
      error = node_stream.ending.value_or(Status());  // Worth another try.
  }
  return error;
}

Status ReplicaStreams::FirstError() const {
  for (size_t index = 0; index < kept_; ++index) KVTRIE_RETURN_IF_ERROR(ErrorOf(index));
  return {};
}

}  // namespace kvtrie
