#include "client/extensions/near_duplicates/gather.h"

#include "client/read/fetcher.h"

namespace kvtrie::near {
namespace {

// What the fetches of one gathering share.
struct Progress {
  const Gathering* gathering = nullptr;
  std::vector<size_t> left;  // The paths of the fetch under way.
  std::mutex mutex;          // Guards `done`, and calls of `take`.
  std::vector<bool> done;
};

class Gatherer final : public Unpacker {
 public:
  Gatherer(Progress& progress, const FetchJob& job, std::span<const BlockPath* const> paths) : progress_(&progress) {
    for (const BlockPath* path : paths) indices_.push_back(progress.left[static_cast<size_t>(path - job.paths.data())]);
  }

  Result<bool> Accept(const FetchedFrame& frame) override {
    const size_t index = indices_[frame.path];
    const std::scoped_lock lock(progress_->mutex);
    const Result<bool> whole = progress_->gathering->take(index, frame.bytes);
    if (!whole.ok()) return fault_.emplace(Fault{frame.path, frame.segment_id, whole.status()}).status;
    if (*whole) progress_->done[index] = true;
    return {progress_->done[index]};
  }

  Unpacked Finish(bool /*sent_all*/) override {
    const std::scoped_lock lock(progress_->mutex);
    Unpacked unpacked = {.fault = std::move(fault_)};
    for (const size_t index : indices_) {
      const TokenRange range = progress_->gathering->paths[index].range;
      unpacked.ends.push_back(progress_->done[index] ? range.end : range.begin);
    }
    return unpacked;
  }

 private:
  Progress* progress_;
  std::vector<size_t> indices_;
  std::optional<Fault> fault_;
};

Status NotStored() { return Error(Code::kNotFound, "it is no longer stored"); }

}  // namespace

Leg LegAt(const Survey& survey, size_t index, const BlockPath& path) {
  Leg leg = {.range = {path.range.begin, path.range.begin}, .home = path.home, .trouble = survey.TroubleAt(index)};
  for (const Survey::Sighting& sighting : survey.SightingsOf(index)) {
    const BlockMatch* match = survey.MatchOf(sighting);
    const uint32_t end = match != nullptr ? match->end : path.range.begin;
    leg.holders.push_back({survey.ErrandOf(sighting).node, end, sighting.owner, match != nullptr});
    leg.range.end = std::max(leg.range.end, end);
    if (sighting.owner && match == nullptr && leg.trouble.ok()) leg.trouble = survey.ErrandOf(sighting).failure;
  }
  return leg;
}

Status PresenceOf(const Leg& leg, const BlockPath& path) {
  if (leg.range.end == path.range.end) return {};
  return leg.trouble.ok() ? NotStored() : leg.trouble;
}

Gathered Gather(const PipelineContext& context, const Gathering& gathering, Deadline deadline) {
  const std::vector<BlockPath>& paths = gathering.paths;
  const Survey survey = Survey::Take(*context.router, paths, gathering.question, deadline);
  Gathered gathered;
  Progress progress = {.gathering = &gathering, .done = std::vector<bool>(paths.size())};
  std::vector<Leg> legs;
  for (size_t index = 0; index < paths.size(); ++index) {
    legs.push_back(LegAt(survey, index, paths[index]));
    if (gathered.statuses.emplace_back(PresenceOf(legs.back(), paths[index])).ok()) progress.left.push_back(index);
  }

  // A fetch gives up at the first path that it loses.
  while (!progress.left.empty()) {
    FetchJob job = {.share = gathering.share};
    for (const size_t index : progress.left) {
      job.paths.push_back(paths[index]);
      job.legs.push_back(&legs[index]);
    }
    job.make_unpacker = [&](const std::vector<const BlockPath*>& asked, NodeLink& /*node*/,
                            const std::stop_token& /*stop*/) {
      return std::make_unique<Gatherer>(progress, job, asked);
    };
    const Outcome fetched = Fetch(context, job, deadline);
    gathered.bytes += fetched.bytes;
    std::erase_if(progress.left, [&progress](size_t index) { return progress.done[index]; });
    if (progress.left.empty()) break;
    gathered.statuses[progress.left.front()] = fetched.reason.ok() ? NotStored() : fetched.reason;
    progress.left.erase(progress.left.begin());
  }
  return gathered;
}

}  // namespace kvtrie::near
