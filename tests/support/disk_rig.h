#pragma once

#include "common/base/limits.h"
#include "services/storage/disk/disk_tier.h"
#include "tests/support/checks.h"
#include "tests/support/folder.h"

namespace kvtrie::test {

// A disk tier by itself, and blobs to put in it.
class DiskRig : public testing::Test {
 protected:
  std::unique_ptr<Tier> OpenDisk() { return Must(OpenDiskTier(options, metrics)); }

  // No two places in it are alike, nor two seeds.
  static Bytes Pattern(uint64_t size, uint64_t seed) {
    Bytes bytes(size + sizeof(uint64_t));
    for (uint64_t offset = 0; offset < size; offset += 64) {
      const uint64_t word = seed << 40 | offset;
      std::memcpy(&bytes[offset], &word, sizeof(word));
    }
    bytes.resize(size);
    return bytes;
  }

  static bool Holds(const Tier& disk, BlobKey key, const Bytes& wanted, Verify verify = Verify::kHere) {
    Bytes read(wanted.size());
    return disk.Read(key, read, verify).ok() && read == wanted;
  }

  // Whether any file has the start of that pattern.
  [[nodiscard]] bool LiesOnDisk(uint64_t seed) const { return AnyFileHolds(folder.path(), AsText(Pattern(200, seed))); }

  void UseKey(const std::string& text = std::string(64, 'a')) {
    std::ofstream(options.key_file = folder.path() / "key") << text;
  }

  TemporaryFolder folder;
  DiskOptions options = {{folder.path() / "data"}, 256 * kMiB, 8 * kMiB};
  prometheus::Registry registry;
  NodeMetrics metrics{registry};
};

}  // namespace kvtrie::test
