// The streams of one write, one to each of its nodes. A segment needs only one of its replicas, so a slow one is left.
#pragma once

#include <map>
#include <memory>
#include <span>

#include "client/core/context.h"
#include "client/write/segment_write.h"

namespace kvtrie {

// Dropping it before Finish fails the write at every node.
class ReplicaStreams {
 public:
  // The segment writes must outlive it. `readiness` is for a hand-off, whose cancelling ends a wait for the nodes.
  ReplicaStreams(const PipelineContext& context, std::span<const SegmentWrite> segment_writes, v1::WriteTerms terms,
                 Deadline deadline, const Readiness* readiness = nullptr);

  // Leaves a node out.
  void Fail(const SharedNode& node, Status failure);

  // For a hand-off: returns once the nodes know of all segments, with how many of the first they have room for.
  Task<Result<size_t>> Announce();

  // It waits while the nodes are behind.
  Task<Status> Send(size_t segment_write, Part part, const SharedBytes& frame);

  // Waits until the frames have left.
  Task<Status> Flush();

  // Succeeds if each segment write has reached a node. kNotFound means that the trie has changed since the lookup.
  Task<Status> Finish(bool sent_all);

  // Every copy counts.
  [[nodiscard]] uint64_t bytes() const { return bytes_; }

 private:
  struct NodeStream {
    SharedNode node;
    std::vector<size_t> segment_writes;  // Rising. A segment's number in the stream is its place here.
    size_t opened = 0;
    size_t declined = 0;
    std::unique_ptr<PutStream> stream;
    std::unique_ptr<PutStream> announcement;
    std::optional<Status> ending;

    bool behind = false;  // The write is waiting for it.
    uint64_t written = 0;
    Clock::time_point moved;

    [[nodiscard]] bool failed() const { return ending && !ending->ok(); }
    [[nodiscard]] bool Takes(size_t segment_write) const;
  };

  enum class Goal : uint8_t { kAnnounced, kHasRoom, kFlushed, kEnded };

  [[nodiscard]] PutOptions OptionsFor(const NodeStream& node_stream) const;
  void OpenAll(const NodeStream& node_stream, PutStream& stream) const;
  void AddOpen(size_t segment_write, v1::PutRequest& message) const;
  size_t Cut();

  Task<> Await(Goal goal);
  void Poll(NodeStream& node_stream, Goal goal);

  // Returns when it would be.
  Deadline EndIfOverdue(NodeStream& node_stream, Clock::duration longest, Clock::time_point in_step_until);
  void End(NodeStream& node_stream, const Result<v1::PutResponse>& answer);

  // Whether each of its segments has another replica that is keeping up.
  [[nodiscard]] bool Dispensable(const NodeStream& node_stream) const;
  [[nodiscard]] Clock::duration GraceOf(const NodeStream& node_stream) const;

  // Why a segment write can reach no node any more, if that is so.
  [[nodiscard]] Status ErrorOf(size_t segment_write) const;
  [[nodiscard]] Status FirstError() const;

  const PipelineContext* context_;
  const Readiness* readiness_;
  std::span<const SegmentWrite> segment_writes_;
  size_t kept_;  // The segment writes before a cut.
  v1::WriteTerms terms_;
  Deadline deadline_;
  const std::shared_ptr<Signal> changed_;
  std::map<SharedNode, NodeStream> node_streams_;
  bool cut_made_ = false;
  uint64_t bytes_ = 0;
};

}  // namespace kvtrie
