#include "kernels/cuda/runtime/resources.h"

#include "kernels/cuda/launch/multiplier.h"
#include "kernels/cuda/runtime/batches.h"
#include "kernels/cuda/runtime/context.h"

namespace kvtrie::cuda {
namespace {

// The lanes take a third of the memory, and a team's lane a sixth. The rest is for profiles.
constexpr size_t kLanesShare = 3;
constexpr size_t kTeamShare = 6;

// There are two lanes, and more only if each then has this much.
constexpr size_t kAmpleLane = 128 * kMiB;
constexpr size_t kLargestLane = 2 * kGiB;  // Kernels index their scratch in 32 bits.

constexpr size_t kLeastLane = kMiB / 8;

// How gpu_memory is dealt out.
struct Shares {
  Shares(const AcceleratorOptions& options, size_t memory, double upload_share)
      : lanes(std::clamp<size_t>(memory / kLanesShare / kAmpleLane, 2, kMostLanes)),
        lane(Aligned(std::min(memory / kLanesShare / lanes, kLargestLane))),
        uploads(Aligned(static_cast<size_t>(upload_share * static_cast<double>(memory)))),
        team(Aligned(std::min(memory / kTeamShare, kLargestLane))),
        team_is_apart(options.expects_team || !options.expects_profiles),
        profiles(memory - always() - (team_is_apart ? team : 0)),
        at_open(always() + (options.expects_team ? team : 0) + (options.expects_profiles ? profiles : 0)) {}

  static size_t Aligned(size_t bytes) { return bytes / Arena::kAlignment * Arena::kAlignment; }
  [[nodiscard]] size_t always() const { return lanes * lane + uploads; }

  size_t lanes;
  size_t lane;
  size_t uploads;
  size_t team;
  bool team_is_apart;  // Otherwise a team that comes unexpected gets its lane from the profiles' share.
  size_t profiles;
  size_t at_open;
};

void Warn(const AcceleratorOptions& options, const Status& status) {
  if (!status.ok() && options.warn) options.warn(status.message());
}

Result<Shares> SharesThatFit(const AcceleratorOptions& options, double upload_share) {
  const Result<size_t> spare = SpareDeviceBytes();
  KVTRIE_RETURN_IF_ERROR(spare.status());
  const Shares asked(options, options.memory, upload_share);
  if (asked.at_open <= *spare) return asked;
  const auto memory = static_cast<size_t>(static_cast<double>(*spare) / static_cast<double>(asked.at_open) *
                                          static_cast<double>(options.memory));
  const Shares less(options, memory, upload_share);
  if (less.lane < kLeastLane)
    return Error(Code::kExhausted, "the GPU can spare only ", *spare, " bytes for gpu_memory");
  Warn(options, Error(Code::kExhausted, "gpu_memory is cut from ", options.memory, " to ", memory,
                      " bytes, to leave half of the GPU's free memory"));
  return less;
}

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
  for_profiles_.reset();
  for_team_.reset();
}

Status Resources::Fill(const AcceleratorOptions& options, double upload_share) {
  const Result<Shares> shares = SharesThatFit(options, upload_share);
  KVTRIE_RETURN_IF_ERROR(shares.status());
  Budget always(shares->always());
  KVTRIE_RETURN_IF_ERROR(always.Reserve());
  if (shares->uploads > 0) {
    Result<Memory> uploads = always.Allocate(shares->uploads);
    KVTRIE_RETURN_IF_ERROR(uploads.status());
    uploads_ = *std::move(uploads);
  }
  const MutexLock lock(mutex_);
  while (idle_.size() < shares->lanes) {
    Result<std::unique_ptr<Lane>> lane = Lane::Make(always, shares->lane);
    KVTRIE_RETURN_IF_ERROR(lane.status());
    idle_.push_back(*std::move(lane));
  }

  // The client works without any of the rest, and tries again when it needs it.
  team_bytes_ = shares->team;
  for_profiles_ = std::make_shared<Budget>(shares->profiles);
  for_team_ = shares->team_is_apart ? std::make_shared<Budget>(shares->team) : for_profiles_;
  profiles_ = std::make_unique<DeviceProfiles>(options, *for_profiles_);
  if (options.expects_team) Warn(options, for_team_->Reserve());
  if (options.expects_profiles) {
    Warn(options, for_profiles_->Reserve());
    Queue queue = idle_.back()->NewQueue();
    Warn(options, queue.scratch().multiplier->Prepare(queue));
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
  return Lane::Make(*for_team_, team_bytes_);
}

}  // namespace kvtrie::cuda
