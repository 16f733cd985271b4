#include "client/extensions/near_duplicates/gather.h"

#include "client/read/fetcher.h"
#include "common/base/mutex.h"

namespace kvtrie::near {
namespace {

// What the fetches of one gathering share.
struct Progress {
  const Gathering* gathering = nullptr;
  std::vector<size_t> left;  // The paths of the fetch under way.
  Mutex mutex;               // Also for calls of `take`.
  std::vector<bool> done KVTRIE_GUARDED_BY(mutex);
};

class Gatherer final : public Unpacker {
 public:
  Gatherer(Progress& progress, const FetchJob& job, std::span<const BlockPath* const> paths) : progress_(&progress) {
    for (const BlockPath* path : paths) indices_.push_back(progress.left[static_cast<size_t>(path - job.paths.data())]);
  }

  Task<Result<bool>> Accept(FetchedFrame& frame) override {
    const size_t index = indices_[frame.path];
    const MutexLock lock(progress_->mutex);
    const Result<bool> whole = progress_->gathering->take(index, frame.bytes.span);
    if (!whole.ok()) co_return fault_.emplace(Fault{frame.path, frame.segment_id, whole.status()}).status;
    if (*whole) progress_->done[index] = true;
    co_return static_cast<bool>(progress_->done[index]);
  }

  Task<Unpacked> Finish(bool /*sent_all*/) override {
    const MutexLock lock(progress_->mutex);
    Unpacked unpacked = {.fault = std::move(fault_)};
    for (const size_t index : indices_) {
      const TokenRange range = progress_->gathering->paths[index].range;
      unpacked.ends.push_back(progress_->done[index] ? range.end : range.begin);
    }
    co_return unpacked;
  }

 private:
  Progress* progress_;
  std::vector<size_t> indices_;
  std::optional<Fault> fault_;
};

Status NotStored() { return Error(Code::kNotFound, "it is no longer stored"); }

}  // namespace

Status PresenceOf(const PlacementRange& placement, const BlockPath& path) {
  if (placement.range.end == path.range.end) return {};
  return placement.error.ok() ? NotStored() : placement.error;
}

Gathered Gather(const PipelineContext& context, const Gathering& gathering, Deadline deadline) {
  const std::vector<BlockPath>& paths = gathering.paths;
  const LookupFanout fanout = SyncWait(LookupFanout::Take(*context.router, paths, gathering.lookup_options, deadline));
  Gathered gathered;
  Progress progress = {.gathering = &gathering, .done = std::vector<bool>(paths.size())};
  std::vector<PlacementRange> placements;
  for (size_t index = 0; index < paths.size(); ++index) {
    placements.push_back(fanout.PlacementRangeAt(index, paths[index]));
    if (gathered.statuses.emplace_back(PresenceOf(placements.back(), paths[index])).ok())
      progress.left.push_back(index);
  }

  // A fetch gives up at the first path that it loses.
  while (!progress.left.empty()) {
    FetchJob job = {.shard = gathering.shard};
    for (const size_t index : progress.left) {
      job.paths.push_back(paths[index]);
      job.placements.push_back(&placements[index]);
    }
    job.make_unpacker = [&](const std::vector<const BlockPath*>& asked, NodeClient& /*node*/,
                            const std::stop_token& /*stop*/) {
      return std::make_unique<Gatherer>(progress, job, asked);
    };
    const Outcome fetched = SyncWait(Fetch(context, job, deadline));
    gathered.bytes += fetched.bytes;
    const MutexLock lock(progress.mutex);
    std::erase_if(progress.left, [&done = progress.done](size_t index) { return done[index]; });
    if (progress.left.empty()) break;
    gathered.statuses[progress.left.front()] = fetched.reason.ok() ? NotStored() : fetched.reason;
    progress.left.erase(progress.left.begin());
  }
  return gathered;
}

}  // namespace kvtrie::near
