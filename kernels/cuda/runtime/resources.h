#pragma once

#include <condition_variable>
#include <functional>

#include "kernels/cuda/runtime/device_profiles.h"
#include "kernels/cuda/runtime/lane.h"

namespace kvtrie::cuda {

// What a client takes of one GPU: its memory, dealt out to lanes and profiles. Any thread may call, with any device
// current.
class Resources {
 public:
  // The options must outlive it. `upload_share` of their memory, a quarter at most, becomes uploads(). If the GPU
  // cannot spare all that they ask for, every share shrinks alike.
  static Result<std::unique_ptr<Resources>> Take(const AcceleratorOptions& options, double upload_share = 0);

  Resources(const Resources&) = delete;
  Resources& operator=(const Resources&) = delete;
  ~Resources();

  // Waits for a lane, and runs `work` with the GPU current. The lane's stream has finished when it returns.
  Status InLane(Urgency urgency, Deadline deadline, const std::function<Status(Queue&)>& work);

  // It must end before this does.
  Result<std::unique_ptr<Lane>> TakeTeamLane();

  [[nodiscard]] DeviceProfiles& profiles() { return *profiles_; }

  // Device memory for the caller's own use, aligned to Arena::kAlignment.
  [[nodiscard]] std::span<uint8_t> uploads() const { return uploads_.bytes; }

 private:
  explicit Resources(int ordinal) : ordinal_(ordinal) {}

  Status Fill(const AcceleratorOptions& options, double upload_share);

  const int ordinal_;
  Memory uploads_;
  size_t team_bytes_ = 0;
  std::shared_ptr<Budget> for_profiles_;
  std::shared_ptr<Budget> for_team_;  // It may be the same.
  std::unique_ptr<DeviceProfiles> profiles_;

  Mutex mutex_;
  std::condition_variable_any freed_;
  std::vector<std::unique_ptr<Lane>> idle_ KVTRIE_GUARDED_BY(mutex_);
  size_t urgent_waiters_ KVTRIE_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvtrie::cuda
