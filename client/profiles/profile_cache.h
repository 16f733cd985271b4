#pragma once

#include <filesystem>
#include <list>
#include <mutex>
#include <stop_token>

#include "client/profiles/profile_file.h"
#include "common/base/mutex.h"
#include "common/rpc/channel.h"

namespace kvtrie {

// Finds the profile that a frame names: in memory, in a local folder, or at a node, where writers put it.
// Any thread may call.
class ProfileCache {
 public:
  // `folder` may be empty. `own` is the client's own profile, or empty.
  ProfileCache(std::filesystem::path folder, ProfileFile own) : folder_(std::move(folder)), own_(std::move(own)) {}

  // A download that fails goes on from there at the next call, from any node.
  Result<ProfileFile> Get(const Digest& hash, Channel& node, Deadline deadline, const std::stop_token& stop);

  // Empty unless it is in memory.
  ProfileFile FindLoaded(const Digest& hash);

  // Gives a node a profile unless it has it. Calls that find it missing together send it once.
  Status Upload(const ProfileFile& file, Channel& node, Deadline deadline);

 private:
  Result<ProfileFile> Download(const Digest& hash, Channel& node, Deadline deadline, const std::stop_token& stop);

  const std::filesystem::path folder_;
  const ProfileFile own_;

  std::timed_mutex uploading_mutex_;

  Mutex loaded_mutex_;
  std::list<ProfileFile> loaded_ KVTRIE_GUARDED_BY(loaded_mutex_);  // Most recently used first.

  std::timed_mutex loading_mutex_;  // One load at a time, which does not hold up profiles that are loaded.
  Digest partial_hash_{};
  Bytes partial_;
};

}  // namespace kvtrie
