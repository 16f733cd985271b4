#include "services/index/catalog.h"

namespace kvtrie {

std::vector<BlockMatch> Catalog::Match(const std::string& tenant, std::span<const BlockPath> paths) {
  const PrefixTrie& trie = tenants_[tenant].trie;
  std::vector<BlockMatch> matches;
  std::vector<EntryId> used;
  for (const BlockPath& path : paths) {
    uint32_t end = path.range.begin;
    for (const PrefixTrie::Step& step : trie.Walk(path)) {
      used.push_back(step.segment);
      end = step.end;
    }
    matches.push_back({end, trie.ShortLinksAfter(path, end)});
  }
  policy_->Touch(used);
  return matches;
}

std::vector<PrefixTrie::Step> Catalog::Resolve(const std::string& tenant, std::span<const BlockPath> paths) {
  const PrefixTrie& trie = tenants_[tenant].trie;
  std::vector<PrefixTrie::Step> steps;
  std::vector<EntryId> used;
  for (const BlockPath& path : paths) {
    const std::vector<PrefixTrie::Step> block = trie.Walk(path);
    for (const PrefixTrie::Step& step : block) {
      steps.push_back(step);
      used.push_back(step.segment);
    }
    if (block.empty() || block.back().end != path.range.end) break;
  }
  policy_->Touch(used);
  return steps;
}

const Entry* Catalog::Find(const std::string& tenant, EntryId id) const {
  const auto listing = entries_.find(id);
  return listing != entries_.end() && listing->second.tenant == FindTenant(tenant) ? &listing->second.entry : nullptr;
}

const Entry* Catalog::FindProfile(const std::string& tenant, const Digest& hash) const {
  const Tenant* owner = FindTenant(tenant);
  if (owner == nullptr) return nullptr;
  const auto profile = owner->profiles.find(hash);
  return profile == owner->profiles.end() ? nullptr : Find(tenant, profile->second.entry);
}

Result<bool> Catalog::AddSegment(const std::string& tenant, const SegmentKey& key, Entry entry) {
  Tenant& owner = tenants_[tenant];
  if (owner.trie.Conflicts(key)) return false;
  const EntryId parent = owner.trie.ParentOf(key);
  if (parent == kNoEntry && key.begin % kBlockTokens != 0) {
    return Error(Code::kNotFound, "the tokens before token ", key.begin, " are no longer stored");
  }
  const EntryId id = entry.id;
  owner.trie.Insert(id, key);
  policy_->Add(id, parent);
  Listing& listing = entries_[id] = {.entry = std::move(entry), .tenant = &owner, .is_segment = true};
  if (key.profile) listing.profile = Pin(owner, *key.profile);
  return true;
}

bool Catalog::AddProfile(const std::string& tenant, const Digest& hash, Entry entry) {
  Tenant& owner = tenants_[tenant];
  const auto profile = owner.profiles.try_emplace(hash).first;
  if (profile->second.entry != kNoEntry) return false;
  const EntryId id = profile->second.entry = entry.id;
  if (profile->second.pins == 0) policy_->Add(id, kNoEntry);
  entries_[id] = {.entry = std::move(entry), .tenant = &owner, .is_segment = false, .profile = profile};
  return true;
}

void Catalog::PinProfile(const std::string& tenant, const Digest& hash) { Pin(tenants_[tenant], hash); }

void Catalog::UnpinProfile(const std::string& tenant, const Digest& hash) {
  Tenant& owner = tenants_.at(tenant);
  Unpin(owner, owner.profiles.find(hash));
}

EntryId Catalog::ParentOf(const std::string& tenant, const SegmentKey& key) const {
  const Tenant* owner = FindTenant(tenant);
  return owner == nullptr ? kNoEntry : owner->trie.ParentOf(key);
}

std::vector<Entry> Catalog::Remove(EntryId id) {
  const Listing& top = entries_.at(id);
  std::vector<Entry> removed;
  for (const EntryId gone : top.is_segment ? top.tenant->trie.Remove(id) : std::vector{id}) {
    Listing listing = std::move(entries_.extract(gone).mapped());
    policy_->Remove(gone);
    if (listing.profile) {
      ProfileUse& use = (*listing.profile)->second;
      if (listing.is_segment) {
        Unpin(*listing.tenant, *listing.profile);
      } else if (use.pins > 0) {
        use.entry = kNoEntry;
      } else {
        listing.tenant->profiles.erase(*listing.profile);
      }
    }
    removed.push_back(std::move(listing.entry));
  }
  return removed;
}

const Catalog::Tenant* Catalog::FindTenant(const std::string& name) const {
  const auto tenant = tenants_.find(name);
  return tenant == tenants_.end() ? nullptr : &tenant->second;
}

Catalog::ProfilePlace Catalog::Pin(Tenant& tenant, const Digest& hash) {
  const auto profile = tenant.profiles.try_emplace(hash).first;
  if (profile->second.pins++ == 0) policy_->Remove(profile->second.entry);
  return profile;
}

void Catalog::Unpin(Tenant& tenant, ProfilePlace profile) {
  if (--profile->second.pins > 0) return;
  if (profile->second.entry == kNoEntry) {
    tenant.profiles.erase(profile);
  } else {
    policy_->Add(profile->second.entry, kNoEntry);
  }
}

}  // namespace kvtrie
