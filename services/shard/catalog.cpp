#include "services/shard/catalog.h"

#include <ranges>
#include <utility>

namespace kvtrie {
namespace {

uint64_t BytesOfKind(const EntryKind& kind) { return 256 + sizeof(Part) * kind.key->parts.size(); }
uint64_t BytesOfModel(const ModelUse& use) {
  return 256 + use.label->model.SpaceUsedLong() + use.label->serialised.size();
}

EntryKind::Key KindOf(const Record& record) {
  EntryKind::Key key;
  const SegmentKey* const segment = record.segment();
  if (segment != nullptr) key.model = record.label->id;
  key.profile = segment != nullptr ? segment->profile : std::get<Digest>(record.subject);
  key.parts.reserve(record.blobs.size());
  for (const StoredBlob& blob : record.blobs) key.parts.push_back(std::bit_cast<std::array<uint32_t, 4>>(blob.part));
  return key;
}

}  // namespace

Catalog::Catalog(uint64_t memory_bytes, PolicyMaker make_policy)
    : make_policy_(std::move(make_policy)),
      journal_capacity_(std::clamp<uint64_t>(memory_bytes / 1024 / sizeof(EntryId), 1, uint64_t{1} << 20)),
      shards_(memory_bytes / BytesFor(0)) {}

Catalog::~Catalog() {
  for (const auto& bucket : by_id_.buckets()) std::ranges::for_each(bucket, Entry::Unreference());
}

Tenant* Catalog::FindTenant(const std::string& name) {
  Tenant* tenant = BucketOf(name);
  while (tenant != nullptr && tenant->name != name) tenant = tenant->next_in_bucket;
  return tenant;
}

Tenant& Catalog::TenantNamed(const std::string& name) {
  if (Tenant* const found = FindTenant(name)) return *found;
  const auto number = static_cast<TenantNumber>(tenants_.size());
  // An entry leaves the table before it leaves its policy, so what this finds outlives the call to the policy.
  const auto find = [this, number](EntryId id) -> Evictable* {
    const MutexLock lock(ids_mutex_);
    Entry* const* found = by_id_.Find(id);
    return found != nullptr && (*found)->kind->tenant->number == number ? *found : nullptr;
  };
  Tenant& tenant = tenants_.try_emplace(name, name, number, make_policy_(name, find)).first->second;
  tenant.next_in_bucket = BucketOf(name);
  BucketOf(name) = &tenant;
  return tenant;
}

Entry* Catalog::Find(EntryId id) {
  const MutexLock lock(ids_mutex_);
  Entry* const* found = by_id_.Find(id);
  return found == nullptr ? nullptr : *found;
}

Entry* Catalog::Find(const std::string& tenant, EntryId id) {
  Entry* const entry = Find(id);
  return entry != nullptr && entry->kind->tenant->name == tenant ? entry : nullptr;
}

Entry* Catalog::FindProfile(const std::string& tenant, const Digest& hash) {
  const auto& profiles = TenantNamed(tenant).profiles;
  const auto profile = profiles.find(hash);
  return profile == profiles.end() ? nullptr : profile->second.entry;
}

EntryId Catalog::ParentOf(const Tenant& tenant, const SegmentKey& key) {
  const TrieNode* parent = shards_.Of(tenant.number, key.path.placement_key).trie.ParentOf(tenant.number, key);
  if (parent == nullptr) parent = links_.BlockEndingIn(tenant.number, key.parent);
  return parent == nullptr ? kNoEntry : static_cast<const Entry*>(parent)->id;
}

std::optional<std::vector<StoredBlob>> Catalog::BlobsOf(EntryId id) {
  const MutexLock lock(ids_mutex_);
  Entry* const* found = by_id_.Find(id);
  return found == nullptr ? std::nullopt : std::optional(BlobsOf(**found));
}

std::vector<StoredBlob> Catalog::BlobsOf(const Entry& entry) {
  const auto& parts = entry.kind->key->parts;
  std::vector<StoredBlob> blobs(parts.size());
  for (uint32_t index = 0; index < blobs.size(); ++index) {
    const uint32_t size = entry.BlobSize(index);
    blobs[index] =
        entry.is_segment() ? StoredBlob::Frame(std::bit_cast<Part>(parts[index]), size) : StoredBlob{index, size};
  }
  return blobs;
}

Ownership Catalog::OwnershipOf(const Entry& entry) {
  return {&entry.kind->tenant->name, entry.is_segment() ? entry.kind->model->label.get() : nullptr, entry.salt_tag};
}

void Catalog::SetExpiry(Entry& entry, WallTime expires) {
  if (entry.expires.load() != kNever) expiries_.erase(&entry);
  entry.expires = expires;
  if (expires != kNever) expiries_.insert(expiries_.end(), &entry);
}

Result<Entry*> Catalog::Add(const Record& record, const Arrival& arrival) {
  Tenant& owner = TenantNamed(record.tenant);
  const SegmentKey* const key = record.segment();
  Entry::Reference entry = Entry::Make(record.blobs, key != nullptr ? key->block_hashes : std::span<const uint64_t>());
  entry->id = arrival.id;
  entry->cost = arrival.cost & ((uint64_t{1} << 44) - 1);
  entry->expires = record.expires;
  entry->pinned = !record.pins.empty();
  entry->record_size = arrival.record_size & 0xFFFFF;
  entry->listed_at = static_cast<uint32_t>(SecondsSince(started_));
  entry->salt_tag = record.salt_tag;
  const Result<bool> added =
      key != nullptr ? AddSegment(owner, *entry, record, arrival) : AddProfile(owner, *entry, record, arrival);
  KVTRIE_RETURN_IF_ERROR(added.status());
  return *added ? entry.release() : nullptr;
}

// NOLINTNEXTLINE(bugprone-exception-escape)
bool Catalog::AddProfile(Tenant& owner, Entry& entry, const Record& record, const Arrival& arrival) noexcept {
  ProfileUse& profile = owner.profiles[std::get<Digest>(record.subject)];
  if (profile.entry != nullptr) return false;
  profile.entry = &entry;
  List(owner, entry, record);
  if (profile.users == 0) owner.policy.Lock()->Add(entry, {.reloaded = arrival.reloaded});
  return true;
}

// NOLINTNEXTLINE(bugprone-exception-escape)
Result<bool> Catalog::AddSegment(Tenant& owner, Entry& entry, const Record& record, const Arrival& arrival) noexcept {
  const SegmentKey& key = *record.segment();
  const EntryId parent = ParentOf(owner, key);
  Shard& shard = shards_.Of(owner.number, key.path.placement_key);
  {
    const std::scoped_lock lock(shard.mutex);
    if (Result<bool> added = shard.trie.Insert(entry, owner.number, key, arrival.overlap); !added.ok() || !*added)
      return added;
    List(owner, entry, record);  // A fetch may follow as soon as a lookup can find it.
  }
  links_.Add(entry);
  owner.policy.Lock()->Add(
      entry, {parent != kNoEntry ? parent : arrival.follows, NameOfSegment(record.tenant, key.own_links().front()),
              key.range(), record.bytes() + BytesFor(record), record.hand_off, arrival.reloaded});
  return true;
}

void Catalog::List(Tenant& owner, Entry& entry, const Record& record) {
  const auto [kind, is_new] = owner.kinds.try_emplace(KindOf(record));
  if (is_new) {
    kind->second = {&kind->first, &owner};
    Charge(owner, 0, BytesOfKind(kind->second));
  }
  entry.kind = &kind->second;
  ++entry.kind->entries;
  ++owner.entries;
  ++size_;
  Charge(owner, 0, BytesFor(record));
  if (entry.block_hash_count > 0) owner.journal.Add(entry.id);
  if (entry.is_segment()) CountIn(owner, entry, record);
  if (record.expires != kNever) expiries_.insert(expiries_.end(), &entry);
  const MutexLock lock(ids_mutex_);
  by_id_.Insert(&entry);
}

void Catalog::CountIn(Tenant& owner, Entry& entry, const Record& record) {
  ModelUse& use = owner.models[record.label->id];
  if (use.segments == 0) {
    use = {record.tenant, record.label};
    Charge(owner, 0, BytesOfModel(use));
  }
  ++use.segments;
  use.tokens += entry.range.size();
  use.bytes += record.bytes();
  entry.kind->model = &use;
  if (const Digest* profile = record.needed_profile()) RetainProfile(owner, *profile);
  ++segments_;
}

std::vector<Entry::Reference> Catalog::Remove(Entry& entry, Leased leased) {
  std::vector<Entry::Reference> removed;
  if (entry.is_segment()) {
    const std::vector<TrieNode*> parents_first = PrefixTrie::Subtree(entry);
    removed.reserve(parents_first.size());
    Shard& shard = shards_.Of(entry.tenant, entry.placement_key);
    const std::scoped_lock lock(shard.mutex);
    // A lease holds the whole way from the start of a placement range.
    if (leased == Leased::kSpare && entry.leases > 0) return removed;
    for (TrieNode* const node : std::views::reverse(parents_first)) {
      shard.trie.Remove(*node);
      removed.emplace_back(static_cast<Entry*>(node));
    }
  } else {
    removed.emplace_back(&entry);
  }
  for (const Entry::Reference& gone : removed) Unlist(*gone);
  return removed;
}

void Catalog::Unlist(Entry& entry) noexcept {  // NOLINT(bugprone-exception-escape)
  {
    const MutexLock lock(ids_mutex_);
    by_id_.Erase(entry.id);
  }
  if (entry.expires.load() != kNever) expiries_.erase(&entry);
  Tenant& owner = *entry.kind->tenant;
  owner.policy.Lock()->Remove(entry);
  if (entry.is_segment()) {
    CountOut(entry);
  } else if (const auto profile = owner.profiles.find(entry.kind->key->profile.value_or(Digest()));
             profile->second.users > 0) {
    profile->second.entry = nullptr;
  } else {
    owner.profiles.erase(profile);
  }
  EntryKind& kind = *std::exchange(entry.kind, nullptr);
  --owner.entries;
  --size_;
  Charge(owner, BytesFor(kind.key->parts.size()) + entry.block_hashes().size_bytes(), 0);
  if (entry.block_hash_count > 0) owner.journal.Add(entry.id);
  if (--kind.entries > 0) return;
  Charge(owner, BytesOfKind(kind), 0);
  owner.kinds.erase(owner.kinds.find(*kind.key));
}

void Catalog::CountOut(Entry& entry) {
  const EntryKind& kind = *entry.kind;
  ModelUse& use = *kind.model;
  use.tokens -= entry.range.size();
  for (size_t index = 0; index < kind.key->parts.size(); ++index) use.bytes -= entry.BlobSize(index);
  if (--use.segments == 0) {
    Charge(*kind.tenant, BytesOfModel(use), 0);
    kind.tenant->models.erase(kind.key->model);
  }
  if (const std::optional<Digest>& profile = kind.key->profile) ReleaseProfile(*kind.tenant, *profile);
  links_.Remove(entry);
  --segments_;
}

void Catalog::RetainProfile(Tenant& tenant, const Digest& hash) {
  ProfileUse& profile = tenant.profiles[hash];
  if (profile.users++ == 0 && profile.entry != nullptr) tenant.policy.Lock()->Remove(*profile.entry);
}

void Catalog::ReleaseProfile(Tenant& tenant, const Digest& hash) {
  const auto profile = tenant.profiles.find(hash);
  if (--profile->second.users > 0) return;
  if (profile->second.entry == nullptr) {
    tenant.profiles.erase(profile);
  } else {
    tenant.policy.Lock()->Add(*profile->second.entry, {});
  }
}

Entry* Catalog::NextExpired(WallTime now) {
  if (expiries_.empty() || (*expiries_.begin())->expires.load() > now) return nullptr;
  return expiries_.extract(expiries_.begin()).value();
}

std::vector<ModelUse> Catalog::Models() const {
  std::vector<ModelUse> models;
  for (const auto& [name, tenant] : tenants_) {
    for (const auto& [id, use] : tenant.models) models.push_back(use);
  }
  return models;
}

std::vector<EntryId> Catalog::Select(Cursor& cursor, size_t count, const Filter& wanted) {
  MutexLock lock(ids_mutex_);
  const size_t buckets = by_id_.buckets().size();
  if (cursor.left.empty() && cursor.next_bucket < buckets) {
    for (const Entry* const entry : by_id_.buckets()[cursor.next_bucket++]) cursor.left.push_back(entry->id);
  }
  lock.unlock();
  std::vector<EntryId> ids;
  for (; count > 0 && !cursor.left.empty(); --count, cursor.left.pop_back()) {
    if (const Entry* const entry = Find(cursor.left.back()); entry != nullptr && wanted(*entry))
      ids.push_back(entry->id);
  }
  cursor.done = cursor.left.empty() && cursor.next_bucket >= buckets;
  return ids;
}

std::vector<Catalog::PlacementRange> Catalog::Scan(Cursor& cursor, size_t count) {
  const auto is_top = [](const Entry& entry) { return entry.is_segment() && entry.parent() == nullptr; };
  std::vector<PlacementRange> placements;
  for (const EntryId id : Select(cursor, count, is_top)) placements.push_back({id, Find(id)->placement_key});
  return placements;
}

void Catalog::Charge(Tenant& tenant, uint64_t before, uint64_t after) {
  tenant.bytes += after - before;
  bytes_ += after - before;
}

}  // namespace kvtrie
