#include "services/storage/memory/memory_tier.h"

namespace kvtrie {

void MemoryTier::Hold(BlobKey key, SharedBlob blob) { slots_.emplace(key, Slot{std::move(blob), released_.end()}); }

void MemoryTier::Release(BlobKey key) {
  const auto slot = slots_.find(key);
  if (slot != slots_.end() && slot->second.place == released_.end())
    slot->second.place = released_.insert(released_.end(), key);
}

void MemoryTier::Erase(BlobKey key) {
  const auto slot = slots_.extract(key);
  if (slot && slot.mapped().place != released_.end()) released_.erase(slot.mapped().place);
}

SharedBlob MemoryTier::Find(BlobKey key) {
  const auto slot = slots_.find(key);
  if (slot == slots_.end()) return nullptr;
  if (slot->second.place != released_.end()) released_.splice(released_.end(), released_, slot->second.place);
  return slot->second.blob;
}

bool MemoryTier::EvictOne() {
  if (released_.empty()) return false;
  Erase(released_.front());
  return true;
}

}  // namespace kvtrie
