#pragma once

#include "services/storage/tier.h"

namespace kvtrie::test {

// It takes every write, and holds nothing.
class ForgetfulTier final : public Tier {
 public:
  explicit ForgetfulTier(uint64_t capacity) : capacity_(capacity) {}

  [[nodiscard]] uint64_t capacity() const override { return capacity_; }
  [[nodiscard]] EntryId last_entry() const override { return kNoEntry; }
  [[nodiscard]] uint64_t unlisted_bytes() const override { return 0; }
  Result<ListedEntries> List(EntryId /*first*/) override { return ListedEntries(); }
  Status ListTagged(uint64_t /*tag*/, EntryId /*first*/, ListedEntries& /*into*/) override { return {}; }
  Status Read(BlobKey /*key*/, std::span<uint8_t> /*out*/, Verify /*verify*/) const override { return Damaged("none"); }
  Status Write(BlobKey /*key*/, ByteSpan /*bytes*/) override { return {}; }
  Status Erase(EntryId /*entry*/) override { return {}; }
  Status Flush() override { return {}; }

 private:
  uint64_t capacity_;
};

}  // namespace kvtrie::test
