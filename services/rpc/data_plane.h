// The node's side of a lookup, a fetch and a put, whichever transport carries them.
#pragma once

#include <functional>
#include <memory>

#include "kvtrie/v1/cache.pb.h"
#include "services/cluster/membership_view.h"
#include "services/rpc/admission.h"
#include "services/rpc/uploads.h"
#include "services/shard/cache_store.h"

namespace kvtrie {

// Any thread may call. Calls wait for the disk, for memory and for hand-offs, up to the caller's deadline.
class DataPlane {
 public:
  // Sends a frame, or only its header if `frame` is null. It waits while the reader is behind, and may keep the frame
  // for as long as the sending takes. False once the reader has gone.
  using FrameOutlet = std::function<bool(const v1::FetchedFrame& header, SharedBlob frame)>;

  DataPlane(CacheStore& store, MembershipView& membership_view, NodeMetrics& metrics)
      : store_(&store), membership_view_(&membership_view), metrics_(&metrics), admission_(metrics) {}

  // It waits only for a caller that has no view, and while the node is starting.
  Status Lookup(const Caller& caller, const v1::LookupRequest& request, v1::LookupResponse& response);

  // It goes on past a segment that it cannot read, and returns that failure at the end.
  Status Fetch(const Caller& caller, const v1::FetchRequest& request, const FrameOutlet& outlet);

  std::unique_ptr<SegmentUpload> BeginPut(const Caller& caller);

  [[nodiscard]] Admission& admission() { return admission_; }

 private:
  CacheStore* store_;
  MembershipView* membership_view_;
  NodeMetrics* metrics_;
  Admission admission_;
};

}  // namespace kvtrie
