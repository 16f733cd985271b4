#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <span>

#include "services/eviction/evictable.h"
#include "services/shard/prefix_trie.h"
#include "services/shard/record.h"

namespace kvtrie {

struct EntryKind;

// What the index holds of a segment or a profile: no more than lookups and eviction need. It is one allocation, which
// ends in its block hashes and the sizes of its blobs after the first. It outlives its removal for as long as a lookup
// or a lease refers to it.
struct Entry : Evictable, TrieNode {
  struct Unreference {
    void operator()(Entry* entry) const {
      if (entry->references.fetch_sub(1, std::memory_order_acq_rel) > 1) return;
      entry->~Entry();
      operator delete(entry);
    }
  };

  using Reference = std::unique_ptr<Entry, Unreference>;

  static Reference Make(std::span<const StoredBlob> blobs, std::span<const uint64_t> hashes) {
    const size_t more = std::max<size_t>(blobs.size(), 1) - 1;
    Reference entry(new (operator new(sizeof(Entry) + hashes.size_bytes() + sizeof(uint32_t) * more)) Entry());
    entry->block_hash_count = static_cast<uint8_t>(hashes.size());
    auto* const sizes =
        reinterpret_cast<uint32_t*>(std::ranges::copy(hashes, reinterpret_cast<uint64_t*>(entry.get() + 1)).out);
    for (size_t index = 0; index < blobs.size(); ++index)
      (index == 0 ? entry->first_size : sizes[index - 1]) = blobs[index].size;
    return entry;
  }

  Reference Refer() {
    references.fetch_add(1, std::memory_order_relaxed);
    return Reference(this);
  }

  [[nodiscard]] std::span<const uint64_t> block_hashes() const {
    return {reinterpret_cast<const uint64_t*>(this + 1), block_hash_count};
  }
  [[nodiscard]] uint32_t BlobSize(size_t index) const {
    return index == 0 ? first_size
                      : reinterpret_cast<const uint32_t*>(block_hashes().data() + block_hash_count)[index - 1];
  }
  [[nodiscard]] bool is_segment() const { return range.size() > 0; }
  [[nodiscard]] bool HasExpiredBy(WallTime now) const { return expires.load() <= now && !pinned; }

  // Any thread may read these.
  std::atomic<uint32_t> references = 1;
  uint64_t cost : 44 = 0;  // Of its blobs and its record.
  uint64_t record_size : 20 = 0;
  std::atomic<WallTime> expires = kNever;
  std::atomic<uint32_t> leases = 0;  // It rises only under the lock of its shard.
  std::atomic<bool> pinned = false;
  uint8_t block_hash_count = 0;

  uint16_t retention_size = 0;  // Zero while it has no retention record.
  uint32_t first_size = 0;
  uint32_t listed_at = 0;     // In seconds from the catalog's start.
  EntryKind* kind = nullptr;  // Null once it has been removed.
  SaltTag salt_tag = kUnknownSalt;
};

static_assert(sizeof(Entry) <= 280, "it would take the allocator's next size");

inline Entry& EntryOf(const PrefixTrie::Step& step) { return static_cast<Entry&>(*step.segment); }

}  // namespace kvtrie
