#pragma once

#include <map>
#include <optional>
#include <set>

#include "services/storage/disk/blob_index.h"

namespace kvtrie {

// What a drive's regions hold. Each byte of one is live, garbage or wiped. Its owner serialises the calls.
class RegionTable {
 public:
  struct Region {
    uint64_t size = 0;
    uint64_t live = 0;
    uint64_t wiped = 0;
    bool open = false;  // Blobs are still appended to it.
  };

  [[nodiscard]] uint64_t bytes() const { return bytes_; }
  [[nodiscard]] uint64_t live() const { return live_; }
  [[nodiscard]] size_t count() const { return regions_.size(); }

  // Null if there is none.
  [[nodiscard]] const Region* Find(uint64_t number) const;

  [[nodiscard]] LastNumbers& last() { return last_; }

  // False for a row that has outlived its region, or the part of that where it lay.
  [[nodiscard]] bool Holds(const BlobLocation& blob) const;

  // Puts the regions that have changed since the last call in the batch.
  void Save(IndexBatch& batch);

  // Adds it, or replaces it.
  void Set(uint64_t number, const Region& region);
  void Remove(uint64_t number);
  void Close(uint64_t number);

  // For a blob at the region's end.
  void Append(EntryId entry, const BlobLocation& blob);

  // The blob becomes garbage. It does nothing unless the table holds it.
  void Retire(const BlobLocation& blob, IndexBatch& batch);

  // Those with garbage that is not wiped.
  [[nodiscard]] const std::set<uint64_t>& unwiped() const { return unwiped_; }

  // Of the closed ones outside `excepted`: that with the most to free, and that with the least to move.
  [[nodiscard]] std::optional<uint64_t> MostGarbage(const std::set<uint64_t>& excepted) const;
  [[nodiscard]] std::optional<uint64_t> LeastLive(const std::set<uint64_t>& excepted) const;

 private:
  using Ranking = std::set<std::pair<uint64_t, uint64_t>>;

  std::map<uint64_t, Region> regions_;
  std::set<uint64_t> unwiped_;
  std::set<uint64_t> unsaved_;
  LastNumbers last_;
  Ranking by_garbage_;
  Ranking by_live_;
  uint64_t bytes_ = 0;
  uint64_t live_ = 0;
};

}  // namespace kvtrie
