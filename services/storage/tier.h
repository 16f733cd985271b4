#pragma once

#include <map>

#include "common/base/result.h"
#include "services/storage/blob.h"

namespace kvtrie {

// Who checks that the bytes read are those written. A frame carries a checksum that its reader must check anyway.
enum class Verify : uint8_t { kHere, kByReader };

// Holds blobs in a persistent medium behind the memory. One thread changes it, while any may read.
class Tier {
 public:
  Tier() = default;
  Tier(const Tier&) = delete;
  Tier& operator=(const Tier&) = delete;
  virtual ~Tier() = default;

  // The most that its user may keep in it, counting overhead_bytes for each blob.
  [[nodiscard]] virtual uint64_t capacity() const = 0;
  [[nodiscard]] virtual uint64_t overhead_bytes() const = 0;

  // What it takes of its medium now, garbage included.
  [[nodiscard]] virtual uint64_t MeasureBytes() const = 0;

  // The size of every blob that it holds.
  [[nodiscard]] virtual Result<std::map<BlobKey, uint64_t>> List() const = 0;

  // Fills `out`, which must have the blob's size. Only kDamaged and kNotFound say anything about the blob.
  virtual Status Read(BlobKey key, std::span<uint8_t> out, Verify verify) const = 0;
  Status Read(BlobKey key, std::span<uint8_t> out) const { return Read(key, out, Verify::kHere); }

  // Only a record may be written again without an Erase. A crash may undo the latest changes, but never one without all
  // that follow it. It may leave the last blob listed and unreadable, unless that is a record.
  virtual Status Write(BlobKey key, ByteSpan bytes) = 0;

  // Even after a failure, it takes effect before any later write does. Erase all of an entry's blobs or none. After
  // damage, the next start may list them again.
  virtual Status Erase(BlobKey key) = 0;

  // Makes the changes so far outlast a crash.
  virtual Status Flush() = 0;
};

}  // namespace kvtrie
