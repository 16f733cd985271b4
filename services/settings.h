#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "common/base/limits.h"

namespace kvtrie {

inline constexpr uint64_t kMinMemoryBytes = 4 * kMiB;
inline constexpr uint64_t kMinDiskBytes = 8 * kMiB;

// Everything that an operator decides about a node.
struct NodeSettings {
  std::string listen = "127.0.0.1:7420";  // Port 0 takes any free one.
  std::string metrics_listen;             // Empty for no metrics endpoint.
  std::filesystem::path data_dir;         // Empty for a node that keeps everything in memory.
  uint64_t memory_bytes = kGiB;
  uint64_t disk_bytes = 10 * kGiB;
};

}  // namespace kvtrie
