#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>

#include "common/base/result.h"

namespace kvtrie {

inline constexpr int kDataFolderVersion = 1;

// A folder that is ours, of a format that we read, and locked against other nodes for as long as this lives.
class DataFolder {
 public:
  // Makes the folder if it is missing or empty. It leaves alone any folder that it refuses.
  static Result<DataFolder> Open(const std::filesystem::path& path);

  [[nodiscard]] std::filesystem::path database() const { return path_ / "rocksdb"; }

 private:
  struct Close {
    void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
  };

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, Close> locked_marker_;
};

}  // namespace kvtrie
