#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>

#include "client/lookup/router.h"
#include "client/profiles/profile_cache.h"
#include "common/async/task.h"

namespace kvtrie {

// Tells a writer which profile is published for its checkpoint, and when that changes. Any thread may call.
class ProfileFollower {
 public:
  // It gets none when the last has been rolled back. If it refuses a profile, that is not offered again.
  using Use = std::function<Status(std::optional<ProfileFile>)>;
  using Warn = std::function<void(const std::string&)>;

  static constexpr auto kInterval = std::chrono::seconds(2);

  ProfileFollower(Router& router, ProfileCache& profiles, std::string checkpoint, Use use, Warn warn)
      : router_(&router),
        profiles_(&profiles),
        checkpoint_(std::move(checkpoint)),
        use_(std::move(use)),
        warn_(std::move(warn)) {}

  // Starts its thread, unless it runs, and waits until the cluster has been asked once.
  Task<> AwaitFirstAnswer(Deadline deadline);

 private:
  void Run(const std::stop_token& stop);
  Status Follow(const std::stop_token& stop);
  Result<ProfileFile> Fetch(const Digest& hash, const std::stop_token& stop);

  Router* router_;
  ProfileCache* profiles_;
  const std::string checkpoint_;
  const Use use_;
  const Warn warn_;
  std::atomic<bool> has_asked_ = false;
  std::once_flag started_;

  // The thread's own. They are hashes, or empty.
  std::string used_;
  std::string refused_;
  std::jthread thread_;
};

}  // namespace kvtrie
