#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <random>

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

// Files may come and go meanwhile.
inline uint64_t BytesUnder(const std::filesystem::path& folder) {
  uint64_t total = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    std::error_code gone;
    const uint64_t size = entry.file_size(gone);
    total += gone ? 0 : size;
  }
  return total;
}

}  // namespace kvtrie::test
