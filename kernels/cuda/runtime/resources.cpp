#include "kernels/cuda/runtime/resources.h"

#include "kernels/cuda/runtime/context.h"

namespace kvtrie::cuda {
namespace {

// The lanes take a third of the memory, and a team's lane a sixth. The rest is for profiles.
constexpr size_t kLanesShare = 3;
constexpr size_t kTeamShare = 6;

// There are two lanes, and more only if each then has this much.
constexpr size_t kAmpleLane = 128 * kMiB;
constexpr size_t kLargestLane = 2 * kGiB;  // Kernels index their scratch in 32 bits.

}  // namespace

Result<std::unique_ptr<Resources>> Resources::Take(const AcceleratorOptions& options, double upload_share) {
  const DeviceScope scope(options.ordinal);
  KVTRIE_RETURN_IF_ERROR(scope.status());
  std::unique_ptr<Resources> resources(new Resources(options.ordinal));
  KVTRIE_RETURN_IF_ERROR(resources->Fill(options, upload_share));
  return resources;
}

Resources::~Resources() {
  const DeviceScope scope(ordinal_);
  idle_.clear();
  profiles_.reset();
  uploads_ = {};
  budget_.reset();
}

Status Resources::Fill(const AcceleratorOptions& options, double upload_share) {
  budget_ = std::make_unique<Budget>(options.memory);
  profiles_ = std::make_unique<DeviceProfiles>(options, *budget_);
  team_bytes_ = std::min(options.memory / kTeamShare, kLargestLane);
  if (upload_share > 0) {
    Result<Memory> uploads = budget_->Allocate(static_cast<size_t>(upload_share * static_cast<double>(options.memory)));
    KVTRIE_RETURN_IF_ERROR(uploads.status());
    uploads_ = *std::move(uploads);
  }
  const size_t bytes = options.memory / kLanesShare;
  const size_t lanes = std::clamp<size_t>(bytes / kAmpleLane, 2, kMostLanes);
  const MutexLock lock(mutex_);
  while (idle_.size() < lanes) {
    Result<std::unique_ptr<Lane>> lane = Lane::Make(*budget_, std::min(bytes / lanes, kLargestLane));
    KVTRIE_RETURN_IF_ERROR(lane.status());
    idle_.push_back(*std::move(lane));
  }
  return {};
}

Status Resources::InLane(Urgency urgency, Deadline deadline, const std::function<Status(Queue&)>& work) {
  const DeviceScope scope(ordinal_);
  KVTRIE_RETURN_IF_ERROR(scope.status());
  const size_t urgent = urgency == Urgency::kUrgent ? 1 : 0;
  MutexLock lock(mutex_);
  urgent_waiters_ += urgent;
  const bool has_turn = freed_.wait_until(
      mutex_, deadline, [&]() KVTRIE_REQUIRES(mutex_) { return idle_.size() > (urgent > 0 ? 0 : urgent_waiters_); });
  urgent_waiters_ -= urgent;
  if (!has_turn || Passed(deadline)) {
    freed_.notify_all();
    return DeadlinePassed();
  }
  const auto give_back = [this, urgency](Lane* lane) {
    cudaStreamSynchronize(lane->stream(urgency));
    const MutexLock relock(mutex_);
    idle_.emplace_back(lane);
    freed_.notify_all();
  };
  const std::unique_ptr<Lane, decltype(give_back)> lane(idle_.back().release(), give_back);
  idle_.pop_back();
  lock.unlock();
  Queue queue = lane->NewQueue(urgency);
  return work(queue);
}

Result<std::unique_ptr<Lane>> Resources::TakeTeamLane() {
  const DeviceScope scope(ordinal_);
  KVTRIE_RETURN_IF_ERROR(scope.status());
  return Lane::Make(*budget_, team_bytes_);
}

}  // namespace kvtrie::cuda
