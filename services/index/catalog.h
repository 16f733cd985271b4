// What a node holds, for whom, and what must go to make room.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "common/base/result.h"
#include "services/eviction/policy.h"
#include "services/index/prefix_trie.h"

namespace kvtrie {

// A segment or a profile, as the blobs that make it up.
struct Entry {
  EntryId id = kNoEntry;
  std::vector<uint64_t> blob_sizes;
  uint64_t record_size = 0;
};

// The entries of all tenants, with their tries, their profiles and their order of eviction. It holds no bytes and
// knows no limits. Its owner serialises the calls.
class Catalog {
 public:
  explicit Catalog(std::unique_ptr<EvictionPolicy> policy) : policy_(std::move(policy)) {}

  // How much of each block is stored. What is found counts as used.
  std::vector<BlockMatch> Match(const std::string& tenant, std::span<const BlockPath> paths);

  // The segments of `paths` in order, up to and including the first block that is not whole. They count as used.
  std::vector<PrefixTrie::Step> Resolve(const std::string& tenant, std::span<const BlockPath> paths);

  // Null if it is gone or belongs to another tenant.
  [[nodiscard]] const Entry* Find(const std::string& tenant, EntryId id) const;
  [[nodiscard]] const Entry* FindProfile(const std::string& tenant, const Digest& hash) const;

  // False, adding nothing, if the segment's first link is stored already. It fails if the segment before it in its
  // block is missing.
  Result<bool> AddSegment(const std::string& tenant, const SegmentKey& key, Entry entry);

  // False, adding nothing, if the tenant has that profile.
  bool AddProfile(const std::string& tenant, const Digest& hash, Entry entry);

  // A profile is no victim while anything has pinned it. Each stored segment pins its own.
  void PinProfile(const std::string& tenant, const Digest& hash);
  void UnpinProfile(const std::string& tenant, const Digest& hash);

  [[nodiscard]] EntryId ParentOf(const std::string& tenant, const SegmentKey& key) const;
  [[nodiscard]] EntryId Victim() const { return policy_->Victim(); }
  [[nodiscard]] size_t size() const { return entries_.size(); }

  // Removes an entry and those that cannot be read without it, and returns them.
  std::vector<Entry> Remove(EntryId id);

 private:
  struct ProfileUse {
    EntryId entry = kNoEntry;  // A damaged profile is dropped even while it is pinned.
    size_t pins = 0;
  };

  struct Tenant {
    PrefixTrie trie;
    std::map<Digest, ProfileUse> profiles;
  };

  using ProfilePlace = std::map<Digest, ProfileUse>::iterator;

  struct Listing {
    Entry entry;
    Tenant* tenant = nullptr;
    bool is_segment = false;
    std::optional<ProfilePlace> profile;  // The one that it needs, or that it is.
  };

  [[nodiscard]] const Tenant* FindTenant(const std::string& name) const;
  ProfilePlace Pin(Tenant& tenant, const Digest& hash);
  void Unpin(Tenant& tenant, ProfilePlace profile);

  std::unique_ptr<EvictionPolicy> policy_;
  std::unordered_map<std::string, Tenant> tenants_;
  std::unordered_map<EntryId, Listing> entries_;
};

}  // namespace kvtrie
