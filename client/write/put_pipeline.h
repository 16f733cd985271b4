// Sends segment writes to their nodes, in one stream to each.
#pragma once

#include <map>
#include <memory>
#include <span>

#include "client/core/context.h"
#include "client/core/task_window.h"
#include "client/write/segment_write.h"

namespace kvtrie {

// Dropping it before Finish fails the write at every node.
class PutPipeline {
 public:
  // The segment writes must outlive it.
  PutPipeline(const PipelineContext& context, std::span<const SegmentWrite> segment_writes, v1::WriteTerms terms,
              Deadline deadline);

  // Leaves a node out.
  void Fail(const SharedNode& node, Status failure);

  // For a hand-off: returns once the nodes know of all segments.
  Status Announce();

  // Encodes the next frames while the last ones are sent. Without `readiness`, everything is ready.
  // `batches` is for the segment writes that have an order.
  Status Send(Readiness* readiness, BatchEncoder* batches);

  // Succeeds if each segment write has reached a node. kNotFound means that the trie has changed since the lookup.
  Status Finish();

  // Every copy counts.
  [[nodiscard]] uint64_t bytes() const { return bytes_; }

 private:
  struct NodeStream {
    std::vector<size_t> segment_writes;  // Rising. A segment's number in the stream is its place here.
    size_t opened = 0;
    std::unique_ptr<PutStream> stream;
    std::optional<Status> ending;
  };

  struct Outgoing {
    size_t segment_write = 0;
    Part part;
    Result<Bytes> frame;
  };

  using Window = TaskWindow<std::vector<Outgoing>>;

  // Pieces that are encoded together.
  struct Batch {
    std::vector<std::pair<size_t, const SegmentWrite::Piece*>> pieces;
    uint64_t raw_bytes = 0;
  };

  [[nodiscard]] std::unique_ptr<PutStream> NewStream(NodeClient& node) const;
  bool OpenAll(const NodeStream& node_stream, PutStream& stream) const;
  Status SendReady(const Readiness::Layers& before, const Readiness::Layers& now, Window& window);
  Status Dispatch(Batch batch, bool alone, Window& window);
  [[nodiscard]] std::vector<Outgoing> Encode(const Batch& batch) const;
  Status Forward(const std::vector<Outgoing>& frames);
  Status Forward(const Outgoing& outgoing);
  void End(const SharedNode& node, NodeStream& node_stream, PutStream& stream);

  // Why a segment write can reach no node any more, if that is so.
  [[nodiscard]] Status ErrorOf(const SegmentWrite& segment_write) const;
  [[nodiscard]] Status FirstError() const;

  const PipelineContext* context_;
  std::span<const SegmentWrite> segment_writes_;
  v1::WriteTerms terms_;
  Deadline deadline_;
  std::map<SharedNode, NodeStream> node_streams_;
  BatchEncoder* batches_ = nullptr;
  size_t unsent_ = 0;  // Pieces.
  bool sent_all_ = false;
  uint64_t bytes_ = 0;
};

}  // namespace kvtrie
