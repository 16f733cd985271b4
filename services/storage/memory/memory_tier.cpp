#include "services/storage/memory/memory_tier.h"

namespace kvtrie {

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

void MemoryTier::Erase(BlobKey first, BlobKey last) {
  for (auto slot = slots_.lower_bound(first); slot != slots_.end() && slot->first <= last; slot = slots_.erase(slot)) {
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
