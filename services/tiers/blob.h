// The bytes that tiers hold, and their keys.
#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <span>

#include "common/base/bytes.h"
#include "services/entry_id.h"
#include "services/tiers/memory_budget.h"

namespace kvtrie {

struct BlobKey {
  // The index of the blob that describes an entry.
  static constexpr uint32_t kRecord = UINT32_MAX;

  EntryId entry = kNoEntry;
  uint32_t index = 0;

  auto operator<=>(const BlobKey&) const = default;
};

// Bytes that count against a budget for as long as anything refers to them, a slow reader included.
class Blob {
 public:
  // What a blob costs beyond its bytes: this object, its place in a tier, and the allocator's headers.
  static constexpr uint64_t kOverheadBytes = 256;

  // Takes over size + kOverheadBytes that were already taken from the budget. The bytes are not initialised.
  Blob(size_t size, MemoryBudget& budget)
      : bytes_(std::make_unique_for_overwrite<Array>(size)), size_(size), budget_(&budget) {}
  Blob(const Blob&) = delete;
  Blob& operator=(const Blob&) = delete;
  ~Blob() { budget_->Give(size_ + kOverheadBytes); }

  [[nodiscard]] std::span<uint8_t> bytes() { return {bytes_.get(), size_}; }
  [[nodiscard]] ByteSpan bytes() const { return {bytes_.get(), size_}; }

 private:
  using Array = uint8_t[];  // NOLINT(*-avoid-c-arrays): a vector would write every byte twice.

  std::unique_ptr<Array> bytes_;
  size_t size_;
  MemoryBudget* budget_;
};

using SharedBlob = std::shared_ptr<const Blob>;

}  // namespace kvtrie
