// The bytes that tiers hold, and their keys.
#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <span>

#include "common/base/bytes.h"
#include "services/entry_id.h"
#include "services/storage/memory/blob_memory.h"

namespace kvtrie {

struct BlobKey {
  // The indexes of the two records: that which describes an entry, and that with its later expiry and pins.
  static constexpr uint32_t kRecord = UINT32_MAX;
  static constexpr uint32_t kRetention = kRecord - 1;

  EntryId entry = kNoEntry;
  uint32_t index = 0;

  [[nodiscard]] bool is_record() const { return index >= kRetention; }
  auto operator<=>(const BlobKey&) const = default;
};

// What a node keeps about itself.
inline constexpr BlobKey kNodeRecord = {kNoEntry, BlobKey::kRecord};

// Bytes that count against a budget for as long as anything refers to them, a slow reader included.
class Blob {
 public:
  // What a blob costs beyond its bytes: this object, its place in a tier, and the allocator's headers.
  static constexpr uint64_t kOverheadBytes = 256;

  // Takes over size + kOverheadBytes that were already taken from the budget. The bytes are not initialised.
  Blob(size_t size, BlobMemory& memory) : bytes_(memory.Allocate(size)), memory_(&memory) {}
  Blob(const Blob&) = delete;
  Blob& operator=(const Blob&) = delete;
  ~Blob() {
    memory_->Free(bytes_);
    memory_->budget().Give(bytes_.size() + kOverheadBytes);
  }

  [[nodiscard]] std::span<uint8_t> bytes() { return bytes_; }
  [[nodiscard]] ByteSpan bytes() const { return bytes_; }

 private:
  std::span<uint8_t> bytes_;
  BlobMemory* memory_;
};

using SharedBlob = std::shared_ptr<const Blob>;

inline uint64_t MemoryOf(const Blob& blob) { return blob.bytes().size() + Blob::kOverheadBytes; }

}  // namespace kvtrie
