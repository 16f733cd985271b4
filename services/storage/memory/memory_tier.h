#pragma once

#include <list>
#include <map>

#include "services/storage/blob.h"

namespace kvtrie {

// The blobs that are in memory. A blob is held until it is released, which says that a persistent tier has it too; from
// then on it may be evicted, least recently used first. Its owner serialises the calls.
class MemoryTier {
 public:
  // Does nothing if the key is here already.
  void Hold(BlobKey key, SharedBlob blob);
  void Release(BlobKey key);
  void Erase(BlobKey first, BlobKey last);

  // The memory of those that are held.
  [[nodiscard]] uint64_t held_bytes() const { return held_bytes_; }

  // Null for a blob that is not here.
  SharedBlob Find(BlobKey key);

  // False if no blob is released.
  bool EvictOne();

 private:
  struct Slot {
    SharedBlob blob;
    std::list<BlobKey>::iterator place;  // released_.end() while it is held.
  };

  std::map<BlobKey, Slot> slots_;
  std::list<BlobKey> released_;  // The next to go first.
  uint64_t held_bytes_ = 0;
};

}  // namespace kvtrie
