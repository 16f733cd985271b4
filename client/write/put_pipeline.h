// Makes the frames of some segment writes, and sends them while it makes the next.
#pragma once

#include "client/core/task_window.h"
#include "client/types/requests.h"
#include "client/write/replica_streams.h"
#include "common/async/byte_budget.h"

namespace kvtrie {

// Where a write's frames come from.
struct FrameSupply {
  BatchEncoder* encoder = nullptr;  // For pieces of KV.
  Readiness* readiness = nullptr;   // Set for a hand-off. Otherwise everything is ready.
  ByteBudget* budget = nullptr;     // If set, the write waits its turn there before it encodes.
};

class PutPipeline {
 public:
  // The segment writes are those of the streams, or their first few.
  PutPipeline(const PipelineContext& context, std::span<const SegmentWrite> segment_writes, ReplicaStreams& streams,
              FrameSupply supply, Deadline deadline);

  // It finishes the streams too, unless the deadline has passed.
  Task<Status> Run();

 private:
  struct Outgoing {
    size_t segment_write = 0;
    Part part;
    Result<SharedBytes> frame;
  };

  using Frames = std::vector<Outgoing>;
  using Pieces = std::vector<std::pair<size_t, const SegmentWrite::Piece*>>;

  Task<Status> SendAll();
  Task<Status> SendReady(const Pieces& pieces);
  Task<Status> Dispatch(Pieces batch, uint64_t raw_bytes);
  Task<Status> Drain(bool wholly);
  Task<Status> Forward(Frames frames);
  [[nodiscard]] Frames Encode(const Pieces& batch) const;

  const PipelineContext* context_;
  std::span<const SegmentWrite> segment_writes_;
  ReplicaStreams* streams_;
  FrameSupply supply_;
  Deadline deadline_;
  ByteBudget::Grant grant_;
  uint64_t bytes_in_turn_ = 0;
  TaskWindow<Frames> window_;  // Last, since its tasks use the rest.
};

// For segment writes that hold no KV. The outcome has only its bytes and reason.
Task<Outcome> SendWithoutKv(const PipelineContext& context, std::span<const SegmentWrite> segment_writes,
                            v1::WriteTerms terms, Deadline deadline, ByteBudget* budget = nullptr);

v1::WriteTerms TermsOf(const PipelineContext& context, std::chrono::milliseconds ttl, SaltTag salt_tag);

}  // namespace kvtrie
