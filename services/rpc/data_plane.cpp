#include "services/rpc/data_plane.h"

#include <algorithm>

#include "common/cluster/greeting.h"
#include "common/rpc/wire.h"

namespace kvtrie {
namespace {

// Well inside the time after which a reader turns to another replica.
constexpr auto kHeartbeat = std::chrono::milliseconds(20);

class FrameSender {
 public:
  FrameSender(CacheStore& store, NodeMetrics& metrics, const Caller& caller, const v1::FetchRequest& request,
              const DataPlane::FrameOutlet& outlet)
      : store_(&store), metrics_(&metrics), caller_(&caller), request_(&request), outlet_(&outlet) {}

  // With no frames, it says that the node is alive. False once there is no point in going on.
  bool Send(std::span<const Delivery> frames) {
    if (frames.empty() && !(*outlet_)({}, nullptr)) return Stop(Code::kUnavailable, "the reader went away");
    for (const Delivery& frame : frames) {
      if (frame.segment == lost_ || !IsWanted(frame.blob.part)) continue;
      if (Passed(caller_->deadline)) break;
      Result<SharedBlob> bytes = store_->Read(*caller_, frame.segment, frame.blob, Verify::kByReader);
      if (!bytes.ok()) {
        lost_ = frame.segment;
        status_ = bytes.status();
        continue;
      }
      v1::FetchedFrame header;
      header.set_path(frame.path);
      header.set_segment_id(frame.segment);
      header.set_matched_end(frame.matched_end);
      header.set_size(frame.blob.size);
      if (!(*outlet_)(header, *std::move(bytes))) return Stop(Code::kUnavailable, "the reader went away");
      Count(metrics_->sent_bytes, frame.blob.size);
    }
    return !Passed(caller_->deadline) || Stop(Code::kDeadlineExceeded, "the deadline passed during the fetch");
  }

  bool SendSegment(const Delivery& segment) {
    const Result<std::vector<Delivery>> frames = store_->FramesOf(segment);
    if (!frames.ok()) status_ = frames.status();
    return !frames.ok() || Send(*frames);
  }

  [[nodiscard]] const Status& status() const { return status_; }

 private:
  [[nodiscard]] bool IsWanted(const Part& part) const {
    const auto overlaps = [&part](const v1::Part& share) { return part.Overlap(FromWire(share)).area() > 0; };
    return request_->share().empty() || std::ranges::any_of(request_->share(), overlaps);
  }

  bool Stop(Code code, const char* why) {
    status_ = {code, why};
    return false;
  }

  CacheStore* store_;
  NodeMetrics* metrics_;
  const Caller* caller_;
  const v1::FetchRequest* request_;
  const DataPlane::FrameOutlet* outlet_;
  EntryId lost_ = kNoEntry;
  Status status_;
};

}  // namespace

Status DataPlane::Lookup(const Caller& caller, const v1::LookupRequest& request, v1::LookupResponse& response) {
  const Stopwatch stopwatch(metrics_->lookup_seconds);
  KVTRIE_RETURN_IF_ERROR(CheckGreeting(request.greeting(), membership_view_->cluster()));
  const Result<std::vector<BlockPath>> paths = FromWire(request.paths());
  KVTRIE_RETURN_IF_ERROR(paths.status());
  if (std::cmp_greater(request.pins_size(), Pins::kMaxPerEntry)) {
    return Invalid("a lookup is past the limit of ", Pins::kMaxPerEntry, " pins");
  }
  const Result<std::shared_ptr<const View>> view = membership_view_->ViewFor(request.view(), caller.deadline);
  KVTRIE_RETURN_IF_ERROR(view.status());
  if ((*view)->fingerprint() != request.view()) ToWire(**view, *response.mutable_view());
  if (!request.profile().empty()) {
    const Result<Digest> hash = DigestFromWire(request.profile());
    KVTRIE_RETURN_IF_ERROR(hash.status());
    response.set_has_profile(store_->FindProfile(caller, *hash).has_value());
  }
  const Result<PathOrigins> origins = PathOrigins::Of(request, paths->size());
  KVTRIE_RETURN_IF_ERROR(origins.status());
  const LookupTerms terms = {.purpose = request.purpose(),
                             .ttl = store_->TtlFor(request.ttl_milliseconds()),
                             .pins = {request.pins().data(), static_cast<size_t>(request.pins_size())},
                             .lease = std::chrono::milliseconds(request.lease_milliseconds()),
                             .arriving = request.arriving(),
                             .origins = *origins};
  const Result<LookupAnswer> answer = store_->Lookup(caller, *paths, terms);
  KVTRIE_RETURN_IF_ERROR(answer.status());
  response.set_lease(answer->lease);
  uint64_t asked = 0;
  uint64_t matched = 0;
  for (size_t index = 0; index < paths->size(); ++index) {
    const BlockMatch& match = answer->matches[index];
    const TokenRange range = (*paths)[index].range;
    AddToWire(match, response);
    asked += (match.split ? match.end : range.end) - range.begin;  // The rest is asked for in another placement range.
    matched += match.end - range.begin;
  }
  if (request.purpose() == v1::LookupRequest::PURPOSE_READ) {
    metrics_->lookups.Increment();
    Count(metrics_->lookup_tokens, asked);
    Count(metrics_->matched_tokens, matched);
    if (const TenantSeries* tenant = metrics_->tenants.Of(caller.tenant)) {
      Count(tenant->lookup_tokens, asked);
      Count(tenant->matched_tokens, matched);
    }
  }
  return {};
}

Status DataPlane::Fetch(const Caller& caller, const v1::FetchRequest& request, const FrameOutlet& outlet) {
  const Stopwatch stopwatch(metrics_->fetch_seconds);
  const Result<std::vector<BlockPath>> paths = FromWire(request.paths());
  KVTRIE_RETURN_IF_ERROR(paths.status());
  if (std::cmp_greater(request.share_size(), kMaxLayers))
    return Invalid("a share is past the limit of ", kMaxLayers, " parts");
  const Result<Admission::Slot> slot = admission_.Enter(caller, Admission::Kind::kRead);
  KVTRIE_RETURN_IF_ERROR(slot.status());
  KVTRIE_RETURN_IF_ERROR(membership_view_->AwaitFirstRound(caller.deadline));

  FrameSender sender(*store_, *metrics_, caller, request, outlet);
  Watch watch;
  const std::vector<Delivery> stored = store_->Resolve(caller, *paths, request.arriving() ? &watch : nullptr);
  bool going = std::ranges::all_of(stored, [&sender](const Delivery& segment) { return sender.SendSegment(segment); });
  if (watch.watched.empty()) return sender.status();
  while (going) {
    const std::optional<std::vector<Delivery>> arrived = store_->Await(watch, After(kHeartbeat));
    going = arrived && sender.Send(*arrived);
  }
  const Status hand_offs = store_->EndWatch(watch);
  return sender.status().ok() ? hand_offs : sender.status();
}

std::unique_ptr<SegmentUpload> DataPlane::BeginPut(const Caller& caller) {
  return std::make_unique<SegmentUpload>(*store_, admission_, *metrics_, caller);
}

}  // namespace kvtrie
