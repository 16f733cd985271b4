// Profiles as safetensors files.
#pragma once

#include <filesystem>
#include <memory>

#include "kernels/format/profile.h"

namespace kvtrie {

struct ProfileFile {
  std::shared_ptr<const Profile> profile;
  ByteSpan bytes;     // The whole file, for as long as the profile lives.
  std::string model;  // The name that it was calibrated under, if it says.
};

Result<ProfileFile> ParseProfile(Bytes bytes);
Result<ProfileFile> ReadProfile(const std::filesystem::path& path);

}  // namespace kvtrie
