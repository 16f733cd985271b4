// CacheStore: finding and reading what it holds.
#include <spdlog/spdlog.h>

#include "common/frame/frame.h"
#include "services/shard/cache_store.h"
#include "services/shard/route.h"

namespace kvtrie {
namespace {

Status EvictedMeanwhile() { return Error(Code::kNotFound, "a segment was evicted during the fetch"); }

// What a lookup has found, which stays in memory while this lives.
struct Findings {
  Findings(const Tenant& owner, size_t paths, const LookupTerms& terms, Leases::Hold empty)
      : tenant(owner.number), visits(owner.name, terms.purpose, terms.origins, paths), hold(std::move(empty)) {
    matches.reserve(paths);
    entries.reserve(paths);
  }

  void Add(const BlockPath& path, const Route& route) {
    const BlockMatch& match = matches.emplace_back(route.MatchOf(tenant, path));
    const size_t first = entries.size();
    for (const PrefixTrie::Step& step : route.stored) entries.push_back(&EntryOf(step));
    if (match.split) entries.push_back(static_cast<Entry*>(route.trie->SplitMarkerAt(tenant, path, match.end)));
    const std::span<Entry* const> along = std::span(entries).subspan(first);
    for (Entry* const entry : along) hold.Add(*entry);
    visits.Add(path, along, match.split ? path.range.end : route.stored_end(path));
  }

  // Only the client can tell which short link is its own, so a lease covers them all.
  void HoldShortLinks(const BlockPath& path, const PrefixTrie& trie) {
    std::vector<PrefixTrie::Step> steps;
    for (const ShortLink& link : matches.back().short_links) {
      steps.clear();
      trie.Walk(tenant, path.CutAt(link.end, link.link), steps);
      if (!steps.empty()) hold.Add(EntryOf(steps.back()));
    }
  }

  TenantNumber tenant;
  std::vector<BlockMatch> matches;
  std::vector<Entry*> entries;
  Visits visits;
  Leases::Hold hold;
};

// What a node can tell without the codecs. Of another format than it knows, it checks only the checksum.
Status CheckStoredFrame(ByteSpan bytes, const SegmentKey& key) {
  KVTRIE_RETURN_IF_ERROR(CheckSeal(bytes));
  const Result<OpenedFrame> frame = OpenFrame(bytes);
  if (!frame.ok() || (frame->header.range == key.range() && std::ranges::equal(frame->links, key.own_links())))
    return {};
  return Damaged("a frame is not of its segment's tokens");
}

}  // namespace

Tenant& CacheStore::TenantOf(const Caller& caller) {
  if (Tenant* const tenant = catalog_->FindTenant(caller.tenant)) return *tenant;
  const MutexLock lock(mutex_);
  return catalog_->TenantNamed(caller.tenant);
}

void CacheStore::Expire(std::span<const EntryId> entries) {
  const MutexLock lock(mutex_);
  capacity_manager_.Expire(entries);
}

Result<LookupAnswer> CacheStore::Lookup(const Caller& caller, std::span<const BlockPath> paths,
                                        const LookupTerms& terms) {
  // For a reader, what cannot be loaded is a miss. Others would store it again, without its pins.
  if (const Status loaded = LoadAlong(caller, paths); terms.purpose != v1::LookupRequest::PURPOSE_READ)
    KVTRIE_RETURN_IF_ERROR(loaded);
  Tenant& tenant = TenantOf(caller);
  const bool peeks = terms.purpose == v1::LookupRequest::PURPOSE_PEEK;
  const bool leases = !peeks && terms.lease > Clock::duration();
  while (true) {
    Findings found(tenant, paths.size(), terms, {unlocked_->leases(), leases ? &tenant.leases : nullptr, paths.size()});
    const auto add = [&](size_t index, const Route& route) {
      found.Add(paths[index], route);
      if (leases) found.HoldShortLinks(paths[index], *route.trie);
    };
    const std::vector<EntryId> expired =
        FindRoutes(catalog_->shards(), {&tenant, paths, terms.arriving, unlocked_->now()}, add);
    if (!expired.empty()) {
      Expire(expired);
      continue;
    }
    if (peeks) return LookupAnswer{std::move(found.matches)};
    const Result<bool> retained = Retain(caller, std::move(found.entries), terms);
    KVTRIE_RETURN_IF_ERROR(retained.status());
    if (!*retained) continue;
    auto stamps = found.visits.Tell(*tenant.policy.Lock());
    return LookupAnswer{std::move(found.matches),
                        leases ? unlocked_->leases().Grant(std::move(found.hold), terms.lease) : 0, std::move(stamps)};
  }
}

// Gives them a writer's time to live, and pins. False, changing nothing, if one has gone since it was found.
Result<bool> CacheStore::Retain(const Caller& caller, std::vector<Entry*> entries, const LookupTerms& terms) {
  WallTime until;
  if (terms.purpose == v1::LookupRequest::PURPOSE_WRITE) until = terms.ttl ? unlocked_->now() + *terms.ttl : kNever;
  const auto lasts = [until](const Entry* entry) { return entry->expires.load() >= until; };
  if (terms.pins.empty() && terms.retention == nullptr && std::ranges::all_of(entries, lasts)) return true;
  std::ranges::sort(entries, {}, &Entry::id);
  entries.erase(std::ranges::unique(entries).begin(), entries.end());

  const MutexLock lock(mutex_);
  if (std::ranges::find(entries, nullptr, &Entry::kind) != entries.end()) return false;
  capacity_manager_.KeepUntil(entries, until);
  for (const uint64_t pin : terms.pins) KVTRIE_RETURN_IF_ERROR(capacity_manager_.Pin(caller.tenant, pin, entries));
  if (terms.retention != nullptr)
    KVTRIE_RETURN_IF_ERROR(retentions_.Add(catalog_->TenantNamed(caller.tenant), *terms.retention, entries));
  return true;
}

Status CacheStore::Release(const Caller& caller, std::span<const uint64_t> leases, std::span<const uint64_t> pins) {
  const Tenant& tenant = TenantOf(caller);
  for (const uint64_t lease : leases) unlocked_->leases().Release(tenant.leases, lease);
  for (const uint64_t pin : pins) {
    KVTRIE_RETURN_IF_ERROR(LoadTagged({{TagOfPin(caller.tenant, pin)}}, caller.deadline));
    const MutexLock lock(mutex_);
    capacity_manager_.Unpin(caller.tenant, pin);
  }
  return {};
}

std::optional<StoredEntry> CacheStore::FindProfile(const Caller& caller, const Digest& hash) {
  const MutexLock lock(mutex_);
  const Entry* const profile = catalog_->FindProfile(caller.tenant, hash);
  if (profile == nullptr) return std::nullopt;
  return StoredEntry{profile->id, {caller.tenant, hash, Catalog::BlobsOf(*profile)}};
}

std::vector<Delivery> CacheStore::Resolve(const Caller& caller, std::span<const BlockPath> paths, Watch* watch) {
  std::ignore = LoadAlong(caller, paths);
  Tenant& tenant = TenantOf(caller);
  while (true) {
    std::vector<Delivery> deliveries;
    std::vector<Evictable*> found;
    std::vector<std::pair<SharedPendingWrite, Delivery>> awaited;
    Leases::Hold hold(unlocked_->leases(), nullptr, paths.size());
    const auto add = [&](size_t index, const Route& route) {
      const auto path = static_cast<uint32_t>(index);
      for (const PrefixTrie::Step& step : route.stored) {
        hold.Add(EntryOf(step));
        found.push_back(&EntryOf(step));
        if (step.end > 0) deliveries.push_back({path, EntryOf(step).id, step.end});
      }
      for (const auto& [pending_write, end] : route.awaited)
        awaited.emplace_back(pending_write, Delivery{path, pending_write->id, end});
    };
    const std::vector<EntryId> expired =
        FindRoutes(catalog_->shards(), {&tenant, paths, watch != nullptr, unlocked_->now()}, add);
    if (!expired.empty()) {
      Expire(expired);
      continue;
    }
    if (!awaited.empty()) {
      const MutexLock lock(mutex_);
      if (std::ranges::any_of(awaited, [](const auto& one) { return one.first->ended.has_value(); })) continue;
      for (const auto& [pending_write, pattern] : awaited) PendingWrites::AddToWatch(pending_write, pattern, *watch);
    }
    tenant.policy.Lock()->Touch(found);
    return deliveries;
  }
}

Result<std::vector<Delivery>> CacheStore::FramesOf(const Delivery& segment) {
  const std::optional<std::vector<StoredBlob>> blobs = catalog_->BlobsOf(segment.segment);
  if (!blobs) return EvictedMeanwhile();
  std::vector<Delivery> frames(blobs->size(), segment);
  for (size_t index = 0; index < blobs->size(); ++index) frames[index].blob = (*blobs)[index];
  return frames;
}

std::optional<std::vector<Delivery>> CacheStore::Poll(Watch& watch, bool overdue) {
  const MutexLock lock(mutex_);
  if (watch.ready.empty() && watch.awaited == 0) return std::nullopt;
  // Such a hand-off may never end: ranks that find a block stored leave their part of it out.
  if (overdue && watch.ready.empty() && pending_writes_.AwaitsOnlyWhatIsStored(watch)) {
    watch.failure = Error(Code::kNotFound, "another write has overtaken the hand-off");
    return std::nullopt;
  }
  return std::exchange(watch.ready, {});
}

Status CacheStore::EndWatch(Watch& watch) {
  const MutexLock lock(mutex_);
  pending_writes_.EndWatch(watch);
  return watch.failure;
}

Result<SharedBlob> CacheStore::Read(const Caller& caller, EntryId id, const StoredBlob& blob, Verify verify) {
  Result<SharedBlob> bytes = tiers_->Get({id, blob.index}, blob.size, caller.deadline, verify);
  const Code code = bytes.status().code();
  if (code != Code::kDamaged && code != Code::kNotFound) return bytes;
  if (!catalog_->Has(id)) return EvictedMeanwhile();
  Forget(caller, id, bytes.status());
  return bytes;
}

// What is not found is what the disk did not take, or has lost with a file or a drive. Each was logged then.
void CacheStore::Forget(const Caller& caller, EntryId id, const Status& failure) {
  if (failure.code() == Code::kDamaged) DropDamaged(caller, id, failure.message());
  if (failure.code() == Code::kNotFound) Evict(caller, id);
}

// It drops a segment whose record is lost.
Result<Record> CacheStore::RecordOf(EntryId id) {
  MutexLock lock(mutex_);
  const Entry* const entry = catalog_->Find(id);
  if (entry == nullptr || !entry->is_segment()) return Error(Code::kNotFound, "the segment is gone");
  const Record listed = {.tenant = entry->kind->tenant->name,
                         .label = entry->kind->model->label,
                         .expires = entry->expires,
                         .pins = capacity_manager_.PinsOf(id)};
  const uint32_t size = entry->record_size;
  lock.unlock();
  const Result<Bytes> bytes = tiers_->GetRecord(id, size);
  Result<Record> record = bytes.ok() ? Record::Parse(*bytes, listed.label) : bytes.status();
  if (!record.ok()) {
    Forget({listed.tenant}, id, record.status());
    return record;
  }
  record->label = listed.label;
  record->expires = listed.expires;
  record->pins = listed.pins;
  return record;
}

void CacheStore::DropIfDamaged(const Caller& caller, EntryId segment) {
  MutexLock lock(mutex_);
  if (catalog_->Find(caller.tenant, segment) == nullptr) return;
  lock.unlock();
  const Result<Record> found = RecordOf(segment);
  if (!found.ok()) return;
  const Record& record = *found;
  const bool lacks_profile = record.needed_profile() != nullptr && !FindProfile(caller, *record.needed_profile());
  Status status = lacks_profile ? Damaged("its profile is gone") : Status();
  for (auto blob = record.blobs.begin(); status.ok() && blob != record.blobs.end(); ++blob) {
    const Result<SharedBlob> bytes = Read(caller, segment, *blob, Verify::kByReader);
    if (!bytes.ok()) return;
    status = CheckStoredFrame((*bytes)->bytes(), *record.segment());
  }
  if (!status.ok()) DropDamaged(caller, segment, status.message());
}

void CacheStore::DropDamaged(const Caller& caller, EntryId id, std::string_view cause) {
  const MutexLock lock(mutex_);
  Entry* const entry = catalog_->Find(caller.tenant, id);
  if (entry == nullptr) return;
  spdlog::warn("dropping entry {}: {}", id, cause);
  metrics_->integrity_failures.Increment();
  capacity_manager_.Remove(*entry, v1::FATE_DAMAGED);
}

void CacheStore::Evict(const Caller& caller, EntryId id) {
  const MutexLock lock(mutex_);
  if (Entry* const entry = catalog_->Find(caller.tenant, id))
    Count(metrics_->evictions, capacity_manager_.Remove(*entry, v1::FATE_EVICTED));
}

}  // namespace kvtrie
