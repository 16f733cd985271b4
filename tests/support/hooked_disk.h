#pragma once

#include <functional>
#include <memory>

#include "services/storage/tier.h"

namespace kvtrie::test {

// A disk whose reads of frames may hang or fail. Records, which a node reads as it starts, are smaller.
class HookedDisk final : public Tier {
 public:
  HookedDisk(
      std::unique_ptr<Tier> real, std::function<Status()> before_read, std::function<void()> before_write = [] {},
      std::function<void()> before_erase = [] {})
      : real_(std::move(real)),
        before_read_(std::move(before_read)),
        before_write_(std::move(before_write)),
        before_erase_(std::move(before_erase)) {}

  [[nodiscard]] uint64_t capacity() const override { return real_->capacity(); }
  [[nodiscard]] uint64_t CostOf(uint64_t size) const override { return real_->CostOf(size); }
  [[nodiscard]] uint64_t CostOfRecord(EntryId entry, uint64_t size) const override {
    return real_->CostOfRecord(entry, size);
  }
  [[nodiscard]] EntryId last_entry() const override { return real_->last_entry(); }
  [[nodiscard]] uint64_t unlisted_bytes() const override { return real_->unlisted_bytes(); }
  Result<ListedEntries> List(EntryId first) override {
    if (before_list) KVTRIE_RETURN_IF_ERROR(before_list(first));
    return real_->List(first);
  }
  Status ListTagged(uint64_t tag, EntryId first, ListedEntries& into) override {
    if (before_list_tagged) KVTRIE_RETURN_IF_ERROR(before_list_tagged());
    return real_->ListTagged(tag, first, into);
  }
  Status Write(BlobKey key, ByteSpan bytes) override {
    before_write_();
    return real_->Write(key, bytes);
  }
  Status Erase(EntryId entry) override {
    before_erase_();
    return real_->Erase(entry);
  }
  [[nodiscard]] bool HasLost(EntryId entry) const override { return real_->HasLost(entry); }
  EntryId Place(EntryId least) override { return real_->Place(least); }
  Status Wipe(Deadline deadline) override { return real_->Wipe(deadline); }
  Status Flush() override { return real_->Flush(); }

  Status Read(BlobKey key, std::span<uint8_t> out, Verify verify) const override {
    if (out.size() > 10'000) KVTRIE_RETURN_IF_ERROR(before_read_());
    return real_->Read(key, out, verify);
  }

  std::function<Status(EntryId first)> before_list;
  std::function<Status()> before_list_tagged;

 private:
  std::unique_ptr<Tier> real_;
  std::function<Status()> before_read_;
  std::function<void()> before_write_;
  std::function<void()> before_erase_;
};

}  // namespace kvtrie::test
