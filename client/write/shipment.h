// Sends parcels to their nodes, in one stream to each.
#pragma once

#include <map>
#include <memory>
#include <span>

#include "client/core/context.h"
#include "client/core/task_window.h"
#include "client/write/parcel.h"

namespace kvtrie {

// Dropping it before Finish fails the write at every node.
class Shipment {
 public:
  // The parcels must outlive it.
  Shipment(const PipelineContext& context, std::span<const Parcel> parcels, v1::WriteTerms terms, Deadline deadline);

  // Leaves a node out.
  void Fail(const SharedLink& node, Status failure);

  // For a hand-off: returns once the nodes know of all segments.
  Status Announce();

  // Encodes the next frames while the last ones are sent. Without `readiness`, everything is ready.
  // `batches` is for the parcels that have an order.
  Status Send(Readiness* readiness, BatchEncoder* batches);

  // Succeeds if each parcel has reached a node. kNotFound means that the trie has changed since the lookup.
  Status Finish();

  // Every copy counts.
  [[nodiscard]] uint64_t bytes() const { return bytes_; }

 private:
  struct Outlet {
    std::vector<size_t> parcels;  // Rising. A segment's number in the stream is its place here.
    size_t opened = 0;
    std::unique_ptr<PutStream> stream;
    std::optional<Status> ending;
  };

  struct Outgoing {
    size_t parcel = 0;
    Part part;
    Result<Bytes> frame;
  };

  using Window = TaskWindow<std::vector<Outgoing>>;

  // Pieces that are encoded together.
  struct Batch {
    std::vector<std::pair<size_t, const Parcel::Piece*>> pieces;
    uint64_t raw_bytes = 0;
  };

  [[nodiscard]] std::unique_ptr<PutStream> NewStream(NodeLink& node) const;
  bool OpenAll(const Outlet& outlet, PutStream& stream) const;
  Status SendReady(const Readiness::Layers& before, const Readiness::Layers& now, Window& window);
  Status Dispatch(Batch batch, bool alone, Window& window);
  [[nodiscard]] std::vector<Outgoing> Encode(const Batch& batch) const;
  Status Forward(const std::vector<Outgoing>& frames);
  Status Forward(const Outgoing& outgoing);
  void End(const SharedLink& node, Outlet& outlet, PutStream& stream);

  // Why a parcel can reach no node any more, if that is so.
  [[nodiscard]] Status TroubleOf(const Parcel& parcel) const;
  [[nodiscard]] Status FirstTrouble() const;

  const PipelineContext* context_;
  std::span<const Parcel> parcels_;
  v1::WriteTerms terms_;
  Deadline deadline_;
  std::map<SharedLink, Outlet> outlets_;
  BatchEncoder* batches_ = nullptr;
  size_t unsent_ = 0;  // Pieces.
  bool sent_all_ = false;
  uint64_t bytes_ = 0;
};

}  // namespace kvtrie
