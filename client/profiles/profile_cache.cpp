#include "client/profiles/profile_cache.h"

#include <algorithm>
#include <fstream>
#include <random>
#include <utility>

#include "common/rpc/wire.h"
#include "common/transport/grpc/profile_transfer.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

// Frames of two profiles mix while a new one is rolled out.
constexpr size_t kProfilesInMemory = 3;

// A failure is of no account: the next process downloads the profile again.
void Save(const fs::path& path, ByteSpan bytes) {
  std::error_code error;
  if (fs::create_directories(path.parent_path(), error))
    fs::permissions(path.parent_path(), fs::perms::owner_all, error);
  const fs::path unfinished = Concat(path.string(), '.', std::random_device()());
  std::ofstream file(unfinished, std::ios::binary);
  fs::permissions(unfinished, fs::perms::owner_read | fs::perms::owner_write, error);
  if (!error && file << AsText(bytes) << std::flush) fs::rename(unfinished, path, error);
  fs::remove(unfinished, error);
}

}  // namespace

Result<ProfileFile> ProfileCache::Get(const Digest& hash, Channel& node, Deadline deadline,
                                      const std::stop_token& stop) {
  if (ProfileFile loaded = FindLoaded(hash); loaded.profile) return loaded;
  const std::unique_lock loading(loading_mutex_, deadline);
  if (!loading) return Error(Code::kDeadlineExceeded, "a profile is still being loaded");
  if (ProfileFile loaded = FindLoaded(hash); loaded.profile) return loaded;

  const fs::path path = folder_.empty() ? fs::path() : folder_ / (Hex(hash) + ".kvprofile");
  Result<ProfileFile> file = ReadProfile(path);
  if (!file.ok() || file->profile->hash() != hash) {
    file = Download(hash, node, deadline, stop);
    KVTRIE_RETURN_IF_ERROR(file.status());
    if (!path.empty()) Save(path, file->bytes);
  }
  const MutexLock lock(loaded_mutex_);
  loaded_.push_front(*file);
  if (loaded_.size() > kProfilesInMemory) loaded_.pop_back();
  return file;
}

Status ProfileCache::Upload(const ProfileFile& file, Channel& node, Deadline deadline) {
  const std::unique_lock uploading(uploading_mutex_, deadline);
  if (!uploading) return Error(Code::kDeadlineExceeded, "the profile is still being uploaded");
  return OfferProfile(node, file.profile->hash(), file.bytes, deadline);
}

ProfileFile ProfileCache::FindLoaded(const Digest& hash) {
  if (own_.profile && own_.profile->hash() == hash) return own_;
  const MutexLock lock(loaded_mutex_);
  const auto found = std::ranges::find(loaded_, hash, [](const ProfileFile& file) { return file.profile->hash(); });
  if (found == loaded_.end()) return {};
  loaded_.splice(loaded_.begin(), loaded_, found);
  return *found;
}

Result<ProfileFile> ProfileCache::Download(const Digest& hash, Channel& node, Deadline deadline,
                                           const std::stop_token& stop) {
  if (std::exchange(partial_hash_, hash) != hash) partial_ = {};
  KVTRIE_RETURN_IF_ERROR(FetchProfile(node, hash, partial_, deadline, stop));
  Result<ProfileFile> file = ParseProfile(std::exchange(partial_, {}));
  if (!file.ok()) return Damaged("the node's profile is not usable: ", file.status().message());
  if (file->profile->hash() != hash) return Damaged("the node's profile does not have the hash that the frame names");
  return file;
}

}  // namespace kvtrie
