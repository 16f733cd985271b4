// What a node holds, for whom, and what must go to make room.
#pragma once

#include <absl/container/btree_set.h>
#include <absl/container/node_hash_map.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "common/base/sharded_map.h"
#include "services/eviction/policy.h"
#include "services/shard/prefix_trie.h"
#include "services/shard/record.h"

namespace kvtrie {

struct ModelUse {
  std::string tenant;
  std::shared_ptr<const ModelLabel> label;
  uint64_t segments = 0;
  uint64_t tokens = 0;
  uint64_t bytes = 0;
};

// By the first of its own links, which a lookup knows where its match ends.
inline SegmentName NameOfSegment(const std::string& tenant, const Link& first) {
  return std::hash<std::string>()(tenant) ^ LinkHash()(first);
}

// The entries of all tenants, with their tries, their profiles and their order of eviction. It holds no bytes and
// knows no limits. Its owner serialises the calls.
class Catalog {
 public:
  // Where a scan has got to. One that goes on while entries are added may see some twice.
  struct Cursor {
    size_t next_shard = 0;
    std::vector<EntryId> left;  // Of the shard before that.
    bool done = false;
  };

  // The segment at the start of a placement range.
  struct PlacementRange {
    EntryId top = kNoEntry;
    Link placement_key{};
  };

  // Each tenant has a policy of its own, so that no other's traffic changes what it learns.
  using PolicyMaker = std::function<std::unique_ptr<EvictionPolicy>(const std::string& tenant)>;

  explicit Catalog(PolicyMaker make_policy) : make_policy_(std::move(make_policy)) {}

  // The memory that one more entry would take, and that all of them do.
  static uint64_t BytesFor(size_t blobs) { return 960 + sizeof(uint32_t) * blobs; }
  [[nodiscard]] uint64_t bytes() const { return bytes_; }
  [[nodiscard]] uint64_t BytesOf(const std::string& tenant) { return TenantNamed(tenant).bytes; }
  [[nodiscard]] size_t size() const { return entries_.size(); }
  [[nodiscard]] size_t segments() const { return segments_; }

  [[nodiscard]] const PrefixTrie& TrieOf(const std::string& tenant) { return TenantNamed(tenant).trie; }
  [[nodiscard]] EvictionPolicy& PolicyOf(const std::string& tenant) { return *TenantNamed(tenant).policy; }

  [[nodiscard]] bool Has(EntryId id) const { return entries_.Find(id) != nullptr; }
  [[nodiscard]] bool Has(const std::string& tenant, EntryId id) const;
  [[nodiscard]] EntryId FindProfile(const std::string& tenant, const Digest& hash) const;

  // The entry must be here for these.
  [[nodiscard]] const std::string& TenantOf(EntryId id) const { return entries_.at(id).tenant->name; }
  [[nodiscard]] const PrefixTrie* TrieWith(EntryId id) const;  // Null for a profile.
  [[nodiscard]] std::vector<StoredBlob> BlobsOf(EntryId id) const;
  [[nodiscard]] Record RecordOf(EntryId id) const;  // Without its pins.
  [[nodiscard]] WallTime ExpiryOf(EntryId id) const { return entries_.at(id).expires; }
  [[nodiscard]] Clock::time_point ListedAt(EntryId id) const { return entries_.at(id).listed_at; }
  [[nodiscard]] uint64_t& CostOf(EntryId id) { return entries_.at(id).cost; }
  void SetExpiry(EntryId id, WallTime expires);

  // False, adding nothing, if it is stored already. It fails if the segment before it in its placement range is
  // missing. `follows` is the nearest segment before it in its prompt that its writer knows to be here, if any.
  Result<bool> Add(EntryId id, const Record& record, PrefixTrie::Overlap overlap, EntryId follows);

  // A segment must have no children.
  void Remove(EntryId id);

  // A profile is no victim while anything retains it. Each stored segment retains its own.
  void RetainProfile(const std::string& tenant, const Digest& hash);
  void ReleaseProfile(const std::string& tenant, const Digest& hash);

  // Returns each entry whose time has come once, and then kNoEntry.
  EntryId NextExpired(WallTime now);

  [[nodiscard]] std::vector<ModelUse> Models() const;

  // Among up to `count` more entries, those for which `wanted` holds.
  using Filter = std::function<bool(EntryId, const Ownership&)>;
  [[nodiscard]] std::vector<EntryId> Select(Cursor& cursor, size_t count, const Filter& wanted) const;

  // The placement ranges among up to `count` more entries.
  [[nodiscard]] std::vector<PlacementRange> Scan(Cursor& cursor, size_t count) const;

 private:
  struct ProfileUse {
    EntryId entry = kNoEntry;  // A damaged profile is dropped even while it is retained.
    size_t users = 0;
  };

  using Profiles = std::map<Digest, ProfileUse>;
  using Layouts = std::map<std::vector<Part>, size_t>;  // How many segments have each.

  struct Tenant {
    std::string name;
    PrefixTrie trie;
    Profiles profiles;
    Layouts layouts;
    std::map<std::string, ModelUse> models;  // By id.
    std::unique_ptr<EvictionPolicy> policy;
    uint64_t bytes = 0;
  };

  struct Listing {
    Tenant* tenant = nullptr;
    ModelUse* model = nullptr;  // Null for a profile.
    Layouts::iterator layout;
    Profiles::iterator profile;  // The one that it needs or that it is, or else the end.
    std::vector<uint32_t> blob_sizes;
    WallTime expires = kNever;
    SaltTag salt_tag = kUnknownSalt;
    uint64_t cost = 0;
    Clock::time_point listed_at = Clock::now();
  };

  Tenant& TenantNamed(const std::string& name);
  void Charge(Tenant& tenant, uint64_t bytes);
  void Refund(Tenant& tenant, uint64_t bytes);
  void AddSegment(Listing& listing, const Record& record);
  void RemoveSegment(EntryId id, const Listing& listing);
  static Profiles::iterator Retain(Tenant& tenant, const Digest& hash);
  static void Release(Tenant& tenant, Profiles::iterator profile);

  PolicyMaker make_policy_;
  std::unordered_map<std::string, Tenant> tenants_;
  ShardedMap<absl::node_hash_map<EntryId, Listing>> entries_;
  absl::btree_set<std::pair<WallTime, EntryId>> expiries_;
  size_t segments_ = 0;
  uint64_t bytes_ = 0;
};

}  // namespace kvtrie
