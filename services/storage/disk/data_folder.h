#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "common/base/descriptor.h"
#include "services/entry_id.h"

namespace kvtrie {

inline constexpr int kDataFolderVersion = 2;
inline constexpr uint32_t kMaxDrives = kIdsOfEntry;

// The name of the folder that holds a drive's files. It says whose they are, where no damage to a file can reach it.
struct DriveName {
  uint64_t node = 0;
  uint32_t slot = 0;
  uint64_t slots = 0;      // A bit for each drive that the node had.
  uint64_t key_check = 0;  // Zero without a key.

  [[nodiscard]] std::string text() const;
  static std::optional<DriveName> Parse(const std::string& text);
};

// A folder that is ours or empty, of a format that we read, and locked against other nodes for as long as this lives.
class DataFolder {
 public:
  // It changes nothing, and takes a folder that does not exist for an empty one.
  static Result<DataFolder> Inspect(const std::filesystem::path& path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const std::optional<DriveName>& name() const { return name_; }

  // The databases of format 1 that are left in it, with the oldest rows first.
  [[nodiscard]] const std::vector<std::filesystem::path>& old_databases() const { return old_databases_; }

  // Makes it private, of this format, and the drive of that name. Returns that drive's folder.
  Result<std::filesystem::path> Claim(const DriveName& name);

 private:
  Status Lock();
  Status ReadNames();

  // By the highest format that a name in it gives, and by a file that is not ours, if it has one.
  [[nodiscard]] Status CheckFormat(int named, const std::filesystem::path& other) const;

  std::filesystem::path path_;
  Descriptor locked_;
  std::optional<DriveName> name_;
  std::vector<std::filesystem::path> old_databases_;
};

}  // namespace kvtrie
