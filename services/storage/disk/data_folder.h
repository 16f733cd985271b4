#pragma once

#include <dirent.h>

#include <filesystem>
#include <memory>
#include <vector>

#include "common/base/result.h"

namespace kvtrie {

inline constexpr int kDataFolderVersion = 1;

// A folder that is ours, of a format that we read, and locked against other nodes for as long as this lives.
class DataFolder {
 public:
  // Makes the folder if it is missing or empty. It leaves alone any folder that it refuses.
  static Result<DataFolder> Open(const std::filesystem::path& path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::filesystem::path database() const;

  // Damaged databases whose rows have yet to be saved, the latest first.
  [[nodiscard]] Result<std::vector<std::filesystem::path>> SetAside() const;

  // Makes the database the latest of those.
  [[nodiscard]] Status SetDatabaseAside() const;

 private:
  struct Close {
    void operator()(DIR* folder) const { closedir(folder); }
  };

  std::filesystem::path path_;
  std::unique_ptr<DIR, Close> locked_;
};

}  // namespace kvtrie
