#include "services/storage/memory/memory_tier.h"

namespace kvtrie {
namespace {

uint64_t MemoryOf(const Blob& blob) { return blob.bytes().size() + Blob::kOverheadBytes; }

}  // namespace

void MemoryTier::Hold(BlobKey key, SharedBlob blob) {
  const uint64_t bytes = MemoryOf(*blob);
  if (slots_.emplace(key, Slot{std::move(blob), released_.end()}).second) held_bytes_ += bytes;
}

void MemoryTier::Release(BlobKey key) {
  const auto slot = slots_.find(key);
  if (slot == slots_.end() || slot->second.place != released_.end()) return;
  slot->second.place = released_.insert(released_.end(), key);
  held_bytes_ -= MemoryOf(*slot->second.blob);
}

void MemoryTier::Erase(EntryId entry) {
  for (auto slot = slots_.lower_bound({entry, 0}); slot != slots_.end() && slot->first.entry == entry;
       slot = slots_.erase(slot)) {
    if (slot->second.place == released_.end()) {
      held_bytes_ -= MemoryOf(*slot->second.blob);
    } else {
      released_.erase(slot->second.place);
    }
  }
}

SharedBlob MemoryTier::Find(BlobKey key) {
  const auto slot = slots_.find(key);
  if (slot == slots_.end()) return nullptr;
  if (slot->second.place != released_.end()) released_.splice(released_.end(), released_, slot->second.place);
  return slot->second.blob;
}

bool MemoryTier::EvictOne() {
  if (released_.empty()) return false;
  slots_.erase(released_.front());
  released_.pop_front();
  return true;
}

}  // namespace kvtrie
