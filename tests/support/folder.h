#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <random>
#include <vector>

#include "common/base/result.h"

namespace kvtrie::test {

// A new folder that goes with this object.
class TemporaryFolder {
 public:
  TemporaryFolder() : path_(Concat(testing::TempDir(), "kvtrie-test-", std::random_device()())) {
    std::filesystem::create_directories(path_);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

// In order of their paths.
inline std::vector<std::filesystem::path> FilesUnder(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> files;
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator entry(folder, error); entry != end(entry);
       entry.increment(error)) {
    if (entry->is_regular_file(error)) files.push_back(*entry);
  }
  std::ranges::sort(files);
  return files;
}

// Files may come and go meanwhile. All are listed before any is measured, so those that count lay there together.
inline uint64_t BytesUnder(const std::filesystem::path& folder) {
  uint64_t total = 0;
  for (const std::filesystem::path& file : FilesUnder(folder)) {
    std::error_code gone;
    const uint64_t size = std::filesystem::file_size(file, gone);
    total += gone ? 0 : size;
  }
  return total;
}

inline std::string ContentsOf(const std::filesystem::path& file) {
  return (std::ostringstream() << std::ifstream(file).rdbuf()).str();
}

inline bool AnyFileHolds(const std::filesystem::path& folder, std::string_view bytes) {
  return std::ranges::any_of(FilesUnder(folder),
                             [bytes](const auto& file) { return ContentsOf(file).find(bytes) != std::string::npos; });
}

// The names and contents of all that is under a folder.
inline std::map<std::filesystem::path, std::string> SnapshotOf(const std::filesystem::path& folder) {
  std::map<std::filesystem::path, std::string> snapshot;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder))
    snapshot[entry] = entry.is_regular_file() ? ContentsOf(entry) : "";
  return snapshot;
}

// The regions of a data folder, oldest first.
inline std::vector<std::filesystem::path> RegionsUnder(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> files = FilesUnder(folder);
  std::erase_if(files, [](const auto& file) { return file.extension() != ".region"; });
  std::ranges::sort(files, {}, [](const auto& file) { return std::stoull(file.stem()); });
  return files;
}

// The folder with a data folder's regions and index.
inline std::filesystem::path DriveIn(const std::filesystem::path& folder) {
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.path().filename().string().starts_with("kvtrie-drive-")) return entry.path();
  }
  throw std::runtime_error("the folder has no drive");
}

}  // namespace kvtrie::test
