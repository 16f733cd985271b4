// What a node holds, for whom, and what must go to make room.
#pragma once

#include <absl/container/btree_set.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "services/shard/link_table.h"
#include "services/shard/shards.h"
#include "services/shard/tenant.h"

namespace kvtrie {

// By the first of its own links, which a lookup knows where its match ends.
inline SegmentName NameOfSegment(const std::string& tenant, const Link& first) {
  return std::hash<std::string>()(tenant) ^ LinkHash()(first);
}

// The entries of all tenants, with their tries, their profiles and their order of eviction. It holds no bytes and
// knows no limits. Its owner serialises the calls, but for those that say otherwise.
class Catalog {
 public:
  // Where a scan has got to. One that goes on while entries are added may see some twice.
  struct Cursor {
    size_t next_bucket = 0;
    std::vector<EntryId> left;  // Of the bucket before that.
    bool done = false;
  };

  // The segment at the start of a placement range.
  struct PlacementRange {
    EntryId top = kNoEntry;
    Link placement_key{};
  };

  // How an entry comes in.
  struct Arrival {
    EntryId id = kNoEntry;
    uint64_t cost = 0;
    uint32_t record_size = 0;
    PrefixTrie::Overlap overlap = PrefixTrie::Overlap::kAllowed;
    EntryId follows = kNoEntry;  // The nearest segment before it in its prompt that its writer knows to be here.
    bool reloaded = false;
  };

  using PolicyMaker = std::function<std::unique_ptr<EvictionPolicy>(const std::string& tenant, EvictableFinder)>;

  // It is laid out for an index of `memory_bytes` at most.
  Catalog(uint64_t memory_bytes, PolicyMaker make_policy);
  Catalog(const Catalog&) = delete;
  Catalog& operator=(const Catalog&) = delete;
  ~Catalog();

  // Any thread may call these four. A tenant is never removed.
  [[nodiscard]] Tenant* FindTenant(const std::string& name);
  [[nodiscard]] Shards& shards() { return shards_; }
  [[nodiscard]] bool Has(EntryId id) { return Find(id) != nullptr; }
  [[nodiscard]] std::optional<std::vector<StoredBlob>> BlobsOf(EntryId id);

  Tenant& TenantNamed(const std::string& name);

  // The memory that one more entry would take, and that all of them do.
  static uint64_t BytesFor(size_t blobs) { return 512 + sizeof(uint32_t) * blobs; }
  static uint64_t BytesFor(const Record& record) {
    const SegmentKey* const key = record.segment();
    return BytesFor(record.blobs.size()) + (key != nullptr ? sizeof(uint64_t) * key->block_hashes.size() : 0);
  }
  [[nodiscard]] uint64_t bytes() const { return bytes_; }
  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] size_t segments() const { return segments_; }

  // How many changes a tenant's journal keeps.
  [[nodiscard]] size_t journal_capacity() const { return journal_capacity_; }

  // Null if there is none.
  [[nodiscard]] Entry* Find(EntryId id);
  [[nodiscard]] Entry* Find(const std::string& tenant, EntryId id);
  [[nodiscard]] Entry* FindProfile(const std::string& tenant, const Digest& hash);

  // The segment that holds the token before `key`'s first, or kNoEntry.
  [[nodiscard]] EntryId ParentOf(const Tenant& tenant, const SegmentKey& key);

  // How many segments go on from a full link, in any placement range.
  [[nodiscard]] uint32_t BranchesAfter(const Tenant& tenant, const Link& link) const {
    return links_.BranchesAfter(tenant.number, link);
  }

  [[nodiscard]] static std::vector<StoredBlob> BlobsOf(const Entry& entry);
  [[nodiscard]] static Ownership OwnershipOf(const Entry& entry);
  [[nodiscard]] double AgeOf(const Entry& entry) const { return SecondsSince(started_) - entry.listed_at; }
  void SetExpiry(Entry& entry, WallTime expires);

  // Null, adding nothing, if it is stored already. It fails if the segment before it in its placement range is missing.
  Result<Entry*> Add(const Record& record, const Arrival& arrival);

  // Removes an entry and those that cannot be read without it, and returns them. With kSpare, a leased one stays.
  enum class Leased : uint8_t { kSpare, kRemove };
  std::vector<Entry::Reference> Remove(Entry& entry, Leased leased);

  // A profile is no victim while anything retains it. Each stored segment retains its own.
  static void RetainProfile(Tenant& tenant, const Digest& hash);
  static void ReleaseProfile(Tenant& tenant, const Digest& hash);

  // Returns each entry whose time has come once, and then null.
  Entry* NextExpired(WallTime now);

  [[nodiscard]] std::vector<ModelUse> Models() const;

  // Among up to `count` more entries, those for which `wanted` holds.
  using Filter = std::function<bool(const Entry&)>;
  [[nodiscard]] std::vector<EntryId> Select(Cursor& cursor, size_t count, const Filter& wanted);

  // The placement ranges among up to `count` more entries.
  [[nodiscard]] std::vector<PlacementRange> Scan(Cursor& cursor, size_t count);

 private:
  struct ById {
    using is_transparent = void;

    static EntryId IdOf(EntryId id) { return id; }
    static EntryId IdOf(const Entry* entry) { return entry->id; }

    size_t operator()(const auto& key) const { return absl::HashOf(IdOf(key)); }
    bool operator()(const auto& one, const auto& other) const { return IdOf(one) == IdOf(other); }
  };

  struct ByExpiry {
    bool operator()(const Entry* one, const Entry* other) const {
      return std::pair(one->expires.load(), one->id) < std::pair(other->expires.load(), other->id);
    }
  };

  // An entry that was half in the tables would be freed there, so a failed allocation ends the process instead.
  Result<bool> AddSegment(Tenant& owner, Entry& entry, const Record& record, const Arrival& arrival) noexcept;
  bool AddProfile(Tenant& owner, Entry& entry, const Record& record, const Arrival& arrival) noexcept;
  void Unlist(Entry& entry) noexcept;

  void List(Tenant& owner, Entry& entry, const Record& record);
  void CountIn(Tenant& owner, Entry& entry, const Record& record);
  void CountOut(Entry& entry);
  std::atomic<Tenant*>& BucketOf(const std::string& tenant) {
    return tenants_by_hash_.at(std::hash<std::string>()(tenant) % tenants_by_hash_.size());
  }
  void Charge(Tenant& tenant, uint64_t before, uint64_t after);

  const PolicyMaker make_policy_;
  const size_t journal_capacity_;
  const Clock::time_point started_ = Clock::now();
  Shards shards_;

  std::map<std::string, Tenant> tenants_;
  std::array<std::atomic<Tenant*>, 256> tenants_by_hash_{};  // Lookups on all cores would queue for a lock.

  alignas(64) Mutex ids_mutex_;  // No lock is taken under it.
  SplitTable<absl::flat_hash_set<Entry*, ById, ById>> by_id_ KVTRIE_GUARDED_BY(ids_mutex_);  // Each is a reference.

  LinkTable links_;
  absl::btree_set<Entry*, ByExpiry> expiries_;
  size_t size_ = 0;
  size_t segments_ = 0;
  uint64_t bytes_ = 0;
};

}  // namespace kvtrie
