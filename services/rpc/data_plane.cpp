#include "services/rpc/data_plane.h"

#include <algorithm>

#include "common/cluster/greeting.h"
#include "common/rpc/wire.h"
#include "services/rpc/frame_reader.h"

namespace kvtrie {
namespace {

// The first is well inside the time after which a reader turns to another replica.
constexpr Clock::duration kFirstHeartbeat = std::chrono::milliseconds(20);
constexpr Clock::duration kSparsestHeartbeat = std::chrono::milliseconds(500);

std::vector<Part> ShareOf(const v1::FetchRequest& request) {
  std::vector<Part> share;
  for (const v1::Part& part : request.share()) share.push_back(FromWire(part));
  return share;
}

// One fetch.
class FrameSender {
 public:
  FrameSender(CacheStore& store, NodeMetrics& metrics, ThreadPool& disk_threads, const Caller& caller,
              const v1::FetchRequest& request, const DataPlane::FrameWriter& write)
      : store_(&store),
        metrics_(&metrics),
        caller_(&caller),
        request_(&request),
        write_(&write),
        reader_(store, disk_threads, caller, ShareOf(request)) {}
  FrameSender(const FrameSender&) = delete;
  FrameSender& operator=(const FrameSender&) = delete;

  ~FrameSender() {
    if (!watch_.watched.empty()) std::ignore = store_->EndWatch(watch_);
  }

  Task<Status> Run(std::vector<BlockPath> paths, ThreadPool& index_threads) {
    const auto resolve = [this, &paths] {
      return store_->Resolve(*caller_, std::exchange(paths, {}), request_->arriving() ? &watch_ : nullptr);
    };
    if (store_->loading()) {
      reader_.AddSegments(co_await Offload(resolve, &index_threads));
    } else {
      reader_.AddSegments(resolve());
    }
    co_await Send();
    if (watch_.watched.empty()) co_return status_;
    co_await FollowHandOffs();
    const Status hand_offs = store_->EndWatch(watch_);
    watch_.watched.clear();
    co_return status_.ok() ? hand_offs : status_;
  }

 private:
  // Heartbeats thin out as the wait grows, so that thousands of waiting readers cost little.
  Task<> FollowHandOffs() {
    Clock::time_point last_frame = Clock::now();
    for (Deadline beat = After(kFirstHeartbeat); going_;) {
      const bool overdue = Passed(beat);
      const std::optional<std::vector<Delivery>> arrived = store_->Poll(watch_, overdue);
      if (!arrived) break;
      if (!arrived->empty()) {
        reader_.AddFrames(*arrived);
        co_await Send();
        last_frame = Clock::now();
        beat = last_frame + kFirstHeartbeat;
      } else if (overdue) {
        const Clock::duration sparsest = request_->sparse_heartbeats() ? kSparsestHeartbeat : kFirstHeartbeat;
        const Clock::duration pause = std::clamp((Clock::now() - last_frame) / 4, kFirstHeartbeat, sparsest);
        v1::FetchedFrame header;
        header.set_next_milliseconds(static_cast<uint32_t>(pause / std::chrono::milliseconds(1)));
        const SharedBlob none;
        co_await Write(header, none);
        beat = std::min(After(pause), caller_->deadline);
      } else {
        co_await watch_.changed.Wait(beat);
      }
    }
  }

  Task<> Send() {
    std::exception_ptr thrown;
    try {
      co_await SendWhatIsRead();
    } catch (const std::exception&) {
      thrown = std::current_exception();
    }
    co_await reader_.Finish();
    if (thrown) std::rethrow_exception(thrown);
  }

  Task<> SendWhatIsRead() {
    while (going_) {
      const std::optional<FrameReader::Frame> frame = co_await reader_.Next();
      if (!frame) break;
      if (!frame->bytes.ok()) {
        status_ = frame->bytes.status();
        going_ = !Passed(caller_->deadline);
        continue;
      }
      v1::FetchedFrame header;
      header.set_path(frame->delivery.path);
      header.set_segment_id(frame->delivery.segment);
      header.set_matched_end(frame->delivery.matched_end);
      header.set_size(frame->delivery.blob.size);
      co_await Write(header, *frame->bytes);
    }
  }

  Task<> Write(const v1::FetchedFrame& header, const SharedBlob& frame) {
    going_ = !Passed(caller_->deadline);
    if (going_) going_ = co_await (*write_)(header, frame);
    if (going_) {
      Count(metrics_->sent_bytes, header.size());
    } else if (Passed(caller_->deadline)) {
      status_ = Error(Code::kDeadlineExceeded, "the deadline passed during the fetch");
    } else {
      status_ = Error(Code::kUnavailable, "the reader went away");
    }
  }

  CacheStore* store_;
  NodeMetrics* metrics_;
  const Caller* caller_;
  const v1::FetchRequest* request_;
  const DataPlane::FrameWriter* write_;
  Watch watch_;
  FrameReader reader_;
  bool going_ = true;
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
  if (*view && (*view)->fingerprint() != request.view()) ToWire(**view, *response.mutable_view());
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
                             .retention = request.has_retention() ? &request.retention() : nullptr,
                             .lease = std::chrono::milliseconds(request.lease_milliseconds()),
                             .arriving = request.arriving(),
                             .origins = *origins};
  const Result<LookupAnswer> answer = store_->Lookup(caller, *paths, terms);
  KVTRIE_RETURN_IF_ERROR(answer.status());
  response.set_lease(answer->lease);
  for (const auto& [strand, proposed] : answer->stamps) {
    v1::Stamp& stamp = *response.add_stamps();
    stamp.set_strand(strand);
    ToWire(proposed, stamp);
  }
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
    if (request.arriving() || request.uncounted()) return {};
    Count(metrics_->lookup_tokens, asked);
    Count(metrics_->matched_tokens, matched);
    if (const TenantSeries* tenant = metrics_->tenants.Of(caller.tenant)) {
      Count(tenant->lookup_tokens, asked);
      Count(tenant->matched_tokens, matched);
    }
  }
  return {};
}

Status DataPlane::ReportUsage(const Caller& caller, const v1::ReportUsageRequest& usage) {
  if (uint64_t{usage.local_tokens()} + usage.reused_tokens() > usage.prompt_tokens())
    return Invalid("a prompt's local and reused tokens are more than it has");
  Count(metrics_->prompt_tokens, usage.prompt_tokens());
  Count(metrics_->local_tokens, usage.local_tokens());
  Count(metrics_->reused_tokens, usage.reused_tokens());
  Count(metrics_->hand_off_tokens, usage.hand_off_tokens());
  if (usage.missed_hand_off()) metrics_->missed_hand_offs.Increment();
  metrics_->saved_prefill_seconds.Increment(usage.saved_microseconds() / 1e6);
  if (const TenantSeries* tenant = metrics_->tenants.Of(caller.tenant)) {
    Count(tenant->prompt_tokens, usage.prompt_tokens());
    Count(tenant->reused_tokens, usage.reused_tokens());
    Count(tenant->hand_off_tokens, usage.hand_off_tokens());
  }
  return {};
}

Task<Status> DataPlane::Fetch(const Caller& caller, const v1::FetchRequest& request, const FrameWriter& write) {
  const Stopwatch stopwatch(metrics_->fetch_seconds);
  Result<std::vector<BlockPath>> paths = FromWire(request.paths());
  KVTRIE_CO_RETURN_IF_ERROR(paths.status());
  if (std::cmp_greater(request.share_size(), kMaxLayers))
    co_return Invalid("a share is past the limit of ", kMaxLayers, " parts");
  const Result<Admission::Slot> slot =
      admission_.Enter(caller, Admission::Kind::kRead,
                       Admission::kTransferBytes + request.ByteSizeLong() + 2 * sizeof(Delivery) * paths->size());
  KVTRIE_CO_RETURN_IF_ERROR(slot.status());
  while (membership_view_->starting() && !Passed(caller.deadline)) co_await Sleep(std::chrono::milliseconds(5));
  KVTRIE_CO_RETURN_IF_ERROR(membership_view_->AwaitFirstRound(caller.deadline));
  FrameSender sender(*store_, *metrics_, disk_threads_, caller, request, write);
  Task<Status> sending = sender.Run(*std::move(paths), index_threads_);
  co_return co_await sending;
}

std::unique_ptr<SegmentUpload> DataPlane::BeginPut(const Caller& caller) {
  return std::make_unique<SegmentUpload>(*store_, admission_, *metrics_, caller);
}

}  // namespace kvtrie
