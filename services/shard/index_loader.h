#pragma once

#include <absl/container/btree_set.h>

#include "services/shard/capacity_manager.h"
#include "services/shard/tombstones.h"

namespace kvtrie {

// Brings the entries that the persistent tier had at the start into the index, while the node serves. They come in the
// order of their ids, so that a segment follows its parent, and out of turn when a request needs them. Its owner
// serialises the calls.
class IndexLoader {
 public:
  struct Parsed {
    EntryId id = kNoEntry;
    Result<Record> record;
    size_t record_size = 0;
    size_t retention_size = 0;
  };

  // It needs no lock, and leaves the node's own record out.
  static std::vector<Parsed> Parse(const ListedEntries& entries);

  // Both must outlive it. The entries from `end` on are of this run.
  IndexLoader(CapacityManager& capacity_manager, Tombstones& tombstones, EntryId end);

  // All before it have had their turn.
  [[nodiscard]] EntryId next() const { return next_; }

  // What cannot be listed in its turn is erased.
  void LoadInTurn(const Parsed& entry);
  void LoadEarly(const Parsed& entry);

  // After each batch that has had its turn, and after the last.
  void SetRestAside();
  void Finish();

 private:
  Status Load(const Parsed& entry);
  [[nodiscard]] EntryId DroppedBelow(const Record& record);

  CapacityManager* capacity_manager_;
  Tombstones* tombstones_;
  const EntryId end_;
  EntryId next_ = kNoEntry;
  absl::btree_set<EntryId> early_;  // Loaded, and perhaps removed, before their turn.
  uint64_t early_bytes_ = 0;
  std::map<std::string, size_t> causes_;
  std::map<EntryId, uint64_t> dropped_;  // By the first id after their drop.

  // No profile is evicted before the segments that need it have come.
  std::vector<std::pair<Tenant*, Digest>> profiles_;

  // The latest answers of the tombstones, while those have this fingerprint.
  std::map<decltype(Ownership().key()), EntryId> dropped_below_;
  uint64_t drops_ = 0;
};

}  // namespace kvtrie
