// The node's side of a lookup, a fetch and a put, whichever transport carries them.
#pragma once

#include <functional>
#include <memory>

#include "common/async/spawn.h"
#include "kvtrie/v1/cache.pb.h"
#include "services/cluster/membership_view.h"
#include "services/rpc/admission.h"
#include "services/rpc/uploads.h"
#include "services/shard/cache_store.h"

namespace kvtrie {

// Any thread may call. Tasks wait for the disk, for memory and for hand-offs, up to the caller's deadline.
class DataPlane {
 public:
  // Sends a frame, or only its header if the blob is null. It waits while the reader is behind, and may keep the blob
  // for as long as the sending takes. False once the reader has gone.
  using FrameWriter = std::function<Task<bool>(const v1::FetchedFrame& header, const SharedBlob& frame)>;

  DataPlane(CacheStore& store, MembershipView& membership_view, NodeMetrics& metrics)
      : store_(&store), membership_view_(&membership_view), metrics_(&metrics), admission_(store.budget(), metrics) {}

  // It blocks only for a caller that has no view, and while the node is starting or loading its index.
  Status Lookup(const Caller& caller, const v1::LookupRequest& request, v1::LookupResponse& response);
  [[nodiscard]] bool MayBlock(const v1::LookupRequest& request) const {
    return store_->loading() || membership_view_->ViewMayWait(request.view());
  }

  Status ReportUsage(const Caller& caller, const v1::ReportUsageRequest& usage);

  // It goes on past a segment that it cannot read, and returns that failure at the end.
  Task<Status> Fetch(const Caller& caller, const v1::FetchRequest& request, const FrameWriter& write);

  std::unique_ptr<SegmentUpload> BeginPut(const Caller& caller);

  [[nodiscard]] Admission& admission() { return admission_; }

 private:
  static constexpr size_t kDiskThreads = 16;

  CacheStore* store_;
  MembershipView* membership_view_;
  NodeMetrics* metrics_;
  Admission admission_;
  ThreadPool disk_threads_{kDiskThreads};
  ThreadPool index_threads_{kDiskThreads};  // While the index is being loaded, so that no fetch queues behind frames.
};

}  // namespace kvtrie
