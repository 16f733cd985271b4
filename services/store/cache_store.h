// A node's contents: the catalog and the tiers, kept in step and inside the limits.
#pragma once

#include <memory>
#include <mutex>

#include "services/index/catalog.h"
#include "services/settings.h"
#include "services/store/caller.h"
#include "services/store/record.h"
#include "services/tiers/tiered_store.h"

namespace kvtrie {

// Any thread may call.
class CacheStore {
 public:
  // An entry that is arriving, and that no reader sees before Commit. Dropping it gives its room back.
  class Write {
   public:
    Write(CacheStore& store, Caller caller, EntryId id, Record record);
    Write(const Write&) = delete;
    Write& operator=(const Write&) = delete;
    ~Write();

    // Fails if blobs of this size in all could never fit, so that nothing is evicted for them in vain.
    [[nodiscard]] Status CouldHold(uint64_t bytes) const;

    // Makes room for the next blob, and returns it to be filled and given to Append.
    Result<std::shared_ptr<Blob>> Reserve(uint64_t size);
    void Append(SharedBlob blob);

    // False if another writer was first, which discards this entry. `parts` is empty for a profile.
    Result<bool> Commit(std::vector<Part> parts);

   private:
    // Needs the store's lock.
    Status TakeRoom(uint64_t bytes);

    CacheStore* store_;
    Caller caller_;
    EntryId id_;
    Record record_;
    uint64_t reserved_ = 0;
    bool committed_ = false;
  };

  // Opens the data folder, if the settings name one, and takes up what it holds.
  static Result<std::unique_ptr<CacheStore>> Open(const NodeSettings& settings, NodeMetrics& metrics);

  CacheStore(uint64_t memory_bytes, std::unique_ptr<Tier> lasting, NodeMetrics& metrics);

  std::vector<BlockMatch> Lookup(const Caller& caller, std::span<const BlockPath> paths);
  std::vector<PrefixTrie::Step> Resolve(const Caller& caller, std::span<const BlockPath> paths);
  std::optional<Entry> Find(const Caller& caller, EntryId id);
  std::optional<Entry> FindProfile(const Caller& caller, const Digest& hash);

  // An entry that turns out to be unreadable is dropped.
  Result<SharedBlob> Read(const Caller& caller, const Entry& entry, uint32_t blob);

  void DropDamaged(const Caller& caller, EntryId id, std::string_view cause);

  // It fails for a segment whose profile is not here.
  Result<std::unique_ptr<Write>> BeginWrite(const Caller& caller, std::variant<SegmentKey, Digest> subject);

 private:
  Status Recover();

  // The rest need the lock.
  Status RecoverEntry(EntryId id, const std::map<BlobKey, uint64_t>& blobs);
  [[nodiscard]] uint64_t CostOfBlob(uint64_t size) const;
  [[nodiscard]] uint64_t CostOf(const Entry& entry) const;
  [[nodiscard]] uint64_t CostOfListing(const Entry& entry) const;
  [[nodiscard]] Status NoRoom() const;

  // Evicts until `bytes` fit, and takes them. It gives up when the turn comes to `spared`.
  Status MakeRoom(uint64_t bytes, EntryId spared);
  Result<bool> List(const Record& record, const Entry& entry);
  void Drop(EntryId id);
  void SetUsed(uint64_t used);

  NodeMetrics* metrics_;
  TieredStore tiers_;
  const uint64_t capacity_;  // Of the lasting tier, or of memory where there is none.

  std::mutex mutex_;  // Guards the rest. It is taken before any lock of the tiers.
  Catalog catalog_;
  uint64_t used_ = 0;         // Of capacity_, by entries and by writes under way.
  uint64_t index_bytes_ = 0;  // Of memory, by the catalog.
  EntryId next_id_ = kNoEntry + 1;
};

}  // namespace kvtrie
