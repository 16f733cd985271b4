#include "services/shard/catalog.h"

#include <numeric>

namespace kvtrie {
namespace {

uint64_t BytesOfLayout(const std::vector<Part>& parts) { return 96 + sizeof(Part) * parts.size(); }
uint64_t BytesOfModel(const ModelUse& use) { return 256 + use.label->model.SpaceUsedLong(); }

}  // namespace

bool Catalog::Has(const std::string& tenant, EntryId id) const { return Has(id) && TenantOf(id) == tenant; }

EntryId Catalog::FindProfile(const std::string& tenant, const Digest& hash) const {
  const auto owner = tenants_.find(tenant);
  if (owner == tenants_.end()) return kNoEntry;
  const auto profile = owner->second.profiles.find(hash);
  return profile == owner->second.profiles.end() ? kNoEntry : profile->second.entry;
}

const PrefixTrie* Catalog::TrieWith(EntryId id) const {
  const Listing& listing = entries_.at(id);
  return listing.model == nullptr ? nullptr : &listing.tenant->trie;
}

std::vector<StoredBlob> Catalog::BlobsOf(EntryId id) const {
  const Listing& listing = entries_.at(id);
  std::vector<StoredBlob> blobs(listing.blob_sizes.size());
  for (uint32_t index = 0; index < blobs.size(); ++index) {
    const uint32_t size = listing.blob_sizes[index];
    blobs[index] =
        listing.model == nullptr ? StoredBlob{index, size} : StoredBlob::Frame(listing.layout->first[index], size);
  }
  return blobs;
}

Record Catalog::RecordOf(EntryId id) const {
  const Listing& listing = entries_.at(id);
  Record record = {.tenant = listing.tenant->name, .blobs = BlobsOf(id), .expires = listing.expires};
  if (listing.model == nullptr) {
    record.subject = listing.profile->first;
    return record;
  }
  SegmentKey key = listing.tenant->trie.KeyOf(id);
  for (const Part& part : listing.layout->first) {
    key.whole.layer_end = std::max(key.whole.layer_end, part.layer_end);
    key.whole.head_end = std::max(key.whole.head_end, part.head_end);
  }
  if (listing.profile != listing.tenant->profiles.end()) key.profile = listing.profile->first;
  record.subject = key;
  record.label = listing.model->label;
  record.salt_tag = listing.salt_tag;
  return record;
}

void Catalog::SetExpiry(EntryId id, WallTime expires) {
  expiries_.erase({std::exchange(entries_.at(id).expires, expires), id});
  if (expires != kNever) expiries_.emplace(expires, id);
}

Result<bool> Catalog::Add(EntryId id, const Record& record, PrefixTrie::Overlap overlap, EntryId follows) {
  Tenant& owner = TenantNamed(record.tenant);
  Listing listing = {.tenant = &owner, .profile = owner.profiles.end()};
  if (const SegmentKey* key = record.segment()) {
    const EntryId parent = owner.trie.ParentOf(*key);
    if (Result<bool> added = owner.trie.Insert(id, *key, overlap); !added.ok() || !*added) return added;
    owner.policy->Add({id, parent != kNoEntry ? parent : follows,
                       NameOfSegment(record.tenant, key->own_links().front()), key->range(),
                       record.bytes() + BytesFor(record.blobs.size()), record.hand_off});
    AddSegment(listing, record);
  } else {
    listing.profile = owner.profiles.try_emplace(std::get<Digest>(record.subject)).first;
    if (listing.profile->second.entry != kNoEntry) return false;
    listing.profile->second.entry = id;
    if (listing.profile->second.users == 0) owner.policy->Add({id});
  }
  listing.blob_sizes.resize(record.blobs.size());
  std::ranges::transform(record.blobs, listing.blob_sizes.begin(), &StoredBlob::size);
  Charge(owner, BytesFor(record.blobs.size()));
  entries_[id] = std::move(listing);
  SetExpiry(id, record.expires);
  return true;
}

void Catalog::AddSegment(Listing& listing, const Record& record) {
  std::vector<Part> parts(record.blobs.size());
  std::ranges::transform(record.blobs, parts.begin(), &StoredBlob::part);
  listing.layout = listing.tenant->layouts.try_emplace(std::move(parts)).first;
  if (listing.layout->second++ == 0) Charge(*listing.tenant, BytesOfLayout(listing.layout->first));

  ModelUse& use = listing.tenant->models[record.label->id];
  if (use.segments == 0) {
    use = {record.tenant, record.label};
    Charge(*listing.tenant, BytesOfModel(use));
  }
  ++use.segments;
  use.tokens += record.segment()->range().size();
  use.bytes += record.bytes();
  listing.model = &use;
  listing.salt_tag = record.salt_tag;
  if (const Digest* profile = record.needed_profile()) listing.profile = Retain(*listing.tenant, *profile);
  ++segments_;
}

void Catalog::Remove(EntryId id) {
  SetExpiry(id, kNever);
  const Listing listing = std::move(entries_.at(id));
  entries_.Erase(id);
  listing.tenant->policy->Remove(id);
  Refund(*listing.tenant, BytesFor(listing.blob_sizes.size()));
  if (listing.model != nullptr) {
    RemoveSegment(id, listing);
  } else if (listing.profile->second.users > 0) {
    listing.profile->second.entry = kNoEntry;
  } else {
    listing.tenant->profiles.erase(listing.profile);
  }
}

void Catalog::RemoveSegment(EntryId id, const Listing& listing) {
  Tenant& owner = *listing.tenant;
  ModelUse& use = *listing.model;
  use.tokens -= owner.trie.RangeOf(id).size();
  use.bytes -= std::accumulate(listing.blob_sizes.begin(), listing.blob_sizes.end(), uint64_t{0});
  if (--use.segments == 0) {
    Refund(owner, BytesOfModel(use));
    owner.models.erase(owner.models.find(use.label->id));
  }
  if (--listing.layout->second == 0) {
    Refund(owner, BytesOfLayout(listing.layout->first));
    owner.layouts.erase(listing.layout);
  }
  if (listing.profile != owner.profiles.end()) Release(owner, listing.profile);
  owner.trie.Remove(id);
  --segments_;
}

void Catalog::RetainProfile(const std::string& tenant, const Digest& hash) { Retain(TenantNamed(tenant), hash); }

void Catalog::ReleaseProfile(const std::string& tenant, const Digest& hash) {
  Tenant& owner = tenants_.at(tenant);
  Release(owner, owner.profiles.find(hash));
}

EntryId Catalog::NextExpired(WallTime now) {
  if (expiries_.empty() || expiries_.begin()->first > now) return kNoEntry;
  return expiries_.extract(expiries_.begin()).value().second;
}

std::vector<ModelUse> Catalog::Models() const {
  std::vector<ModelUse> models;
  for (const auto& [name, tenant] : tenants_) {
    for (const auto& [id, use] : tenant.models) models.push_back(use);
  }
  return models;
}

std::vector<EntryId> Catalog::Select(Cursor& cursor, size_t count, const Filter& wanted) const {
  if (cursor.left.empty() && cursor.next_shard < entries_.shards().size()) {
    for (const auto& [id, listing] : entries_.shards()[cursor.next_shard++]) cursor.left.push_back(id);
  }
  std::vector<EntryId> ids;
  for (; count > 0 && !cursor.left.empty(); --count, cursor.left.pop_back()) {
    const Listing* listing = entries_.Find(cursor.left.back());
    if (listing == nullptr) continue;
    const ModelLabel* label = listing->model != nullptr ? listing->model->label.get() : nullptr;
    if (wanted(cursor.left.back(), {&listing->tenant->name, label, listing->salt_tag}))
      ids.push_back(cursor.left.back());
  }
  cursor.done = cursor.left.empty() && cursor.next_shard == entries_.shards().size();
  return ids;
}

std::vector<Catalog::PlacementRange> Catalog::Scan(Cursor& cursor, size_t count) const {
  const auto is_top = [this](EntryId id, const Ownership& entry) {
    return entry.label != nullptr && TrieWith(id)->BeginsPlacementRange(id);
  };
  std::vector<PlacementRange> placements;
  for (const EntryId id : Select(cursor, count, is_top)) placements.push_back({id, TrieWith(id)->PlacementKeyOf(id)});
  return placements;
}

Catalog::Tenant& Catalog::TenantNamed(const std::string& name) {
  const auto [tenant, is_new] = tenants_.try_emplace(name);
  if (is_new) {
    tenant->second.name = name;
    tenant->second.policy = make_policy_(name);
  }
  return tenant->second;
}

void Catalog::Charge(Tenant& tenant, uint64_t bytes) {
  tenant.bytes += bytes;
  bytes_ += bytes;
}

void Catalog::Refund(Tenant& tenant, uint64_t bytes) {
  tenant.bytes -= bytes;
  bytes_ -= bytes;
}

Catalog::Profiles::iterator Catalog::Retain(Tenant& tenant, const Digest& hash) {
  const auto profile = tenant.profiles.try_emplace(hash).first;
  if (profile->second.users++ == 0) tenant.policy->Remove(profile->second.entry);
  return profile;
}

void Catalog::Release(Tenant& tenant, Profiles::iterator profile) {
  if (--profile->second.users > 0) return;
  if (profile->second.entry == kNoEntry) {
    tenant.profiles.erase(profile);
  } else {
    tenant.policy->Add({profile->second.entry});
  }
}

}  // namespace kvtrie
