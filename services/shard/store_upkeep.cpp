// CacheStore: what the rebalancer and operators ask of it.
#include <spdlog/spdlog.h>

#include <algorithm>
#include <ranges>

#include "services/shard/cache_store.h"
#include "services/shard/route.h"

namespace kvtrie {

std::vector<Catalog::PlacementRange> CacheStore::Scan(Catalog::Cursor& cursor, size_t count) {
  const MutexLock lock(mutex_);
  return catalog_->Scan(cursor, count);
}

std::vector<Catalog::PlacementRange> CacheStore::PlacementRangesOf(const Caller& caller,
                                                                   std::span<const BlockPath> paths) {
  std::vector<Catalog::PlacementRange> placements;
  FindRoutes(catalog_->shards(), {&TenantOf(caller), paths}, [&](size_t index, const Route& route) {
    if (!route.stored.empty()) placements.push_back({EntryOf(route.stored.front()).id, paths[index].placement_key});
  });
  return placements;
}

Result<std::vector<StoredEntry>> CacheStore::SegmentsFrom(EntryId top) {
  std::vector<EntryId> ids;
  MutexLock lock(mutex_);
  if (Entry* const entry = catalog_->Find(top)) {
    for (TrieNode* const node : PrefixTrie::Subtree(*entry)) ids.push_back(static_cast<Entry*>(node)->id);
  }
  lock.unlock();
  std::vector<StoredEntry> segments;
  for (const EntryId id : ids) {
    Result<Record> record = RecordOf(id);
    if (record.ok()) {
      segments.push_back({id, *std::move(record)});
    } else if (catalog_->Has(id)) {
      return record.status();
    }
  }
  return segments;
}

std::vector<uint64_t> CacheStore::PinsOf(EntryId id) {
  const MutexLock lock(mutex_);
  return capacity_manager_.PinsOf(id);
}

bool CacheStore::RemoveMoved(std::span<const EntryId> parents_first) {
  unlocked_->leases().Expire();
  bool all = true;
  for (const EntryId id : std::views::reverse(parents_first)) {
    const MutexLock lock(mutex_);
    Entry* const entry = catalog_->Find(id);
    if (entry == nullptr) continue;
    retentions_.LetGo(id);
    if (entry->first_child() != nullptr ||
        capacity_manager_.Remove(*entry, v1::FATE_UNKNOWN, Catalog::Leased::kSpare) == 0)
      all = false;
    Pause();
  }
  return all;
}

uint64_t CacheStore::Drop(v1::Tombstone& tombstone) {
  if (tombstone.unix_microseconds() == 0) {
    const MutexLock lock(mutex_);
    tombstone.set_unix_microseconds(std::max(tombstones_.NextTime(), publications_.NextTime()));
  }
  v1::Tombstones one;
  *one.add_tombstones() = tombstone;
  Drop(one);
  const MutexLock lock(mutex_);
  changed_.wait(mutex_, [this]() KVTRIE_REQUIRES(mutex_) { return dropping_ == 0; });
  return tombstones_.RemovedBy(tombstone);
}

uint64_t CacheStore::RemovedBy(const v1::Tombstone& tombstone) {
  const MutexLock lock(mutex_);
  return tombstones_.RemovedBy(tombstone);
}

uint64_t CacheStore::Drop(const v1::Tombstones& tombstones) {
  const MutexLock lock(mutex_);
  const EntryId first_later = capacity_manager_.next_id();
  const std::vector<v1::Tombstone> news = tombstones_.Merge(tombstones, first_later);
  if (news.empty()) return 0;
  capacity_manager_.StartIdsAt(first_later + 1);  // So that the loader can tell the next drop from this.
  MergePublications({});
  SaveNodeRecord();  // With it, a start finishes the drop.
  const auto covered = [&news](const Ownership& entry) {
    return std::ranges::any_of(news, [&](const v1::Tombstone& one) { return Tombstones::Covers(one, entry); });
  };
  pending_writes_.AbandonIf([&covered](const Record& record) { return covered(record.ownership()); },
                            Error(Code::kExhausted, "the model, the tenant or the salt was dropped during the write"));
  ++dropping_;
  // Matching a name is slow, and the salts are many.
  std::map<decltype(Ownership().key()), bool> verdicts;
  const auto doomed = [&](const Entry& listed) {
    const Ownership entry = Catalog::OwnershipOf(listed);
    const auto may_cover = [&entry](const v1::Tombstone& one) { return Tombstones::MayHaveSalt(one, entry); };
    if (listed.id >= first_later || std::ranges::none_of(news, may_cover)) return false;
    const auto [verdict, is_new] = verdicts.try_emplace(entry.key());
    if (is_new) verdict->second = covered(entry);
    return verdict->second;
  };
  const uint64_t removed = Sweep(doomed, v1::FATE_DROPPED);
  tombstones_.NoteRemoved(news, removed);
  if (--dropping_ == 0) drops_ = tombstones_.fingerprint();
  changed_.notify_all();
  if (removed > 0) spdlog::info("a drop removed {} entries", removed);
  return removed;
}

void CacheStore::Pause() {
  mutex_.GiveWay();
  if (!tiers_->ErasuresPileUp()) return;
  const MutexUnlock unlock(mutex_);
  while (tiers_->ErasuresPileUp()) std::this_thread::sleep_for(std::chrono::microseconds(500));
}

uint64_t CacheStore::Sweep(const Catalog::Filter& doomed, v1::Fate fate) {
  constexpr size_t kSweptAtOnce = 4;
  uint64_t removed = 0;
  for (Catalog::Cursor cursor; !cursor.done; Pause()) {
    for (const EntryId id : catalog_->Select(cursor, kSweptAtOnce, doomed)) {
      if (Entry* const entry = catalog_->Find(id)) removed += capacity_manager_.Remove(*entry, fate);
    }
  }
  return removed;
}

Status CacheStore::Wipe(Deadline deadline) {
  KVTRIE_RETURN_IF_ERROR(AwaitLoaded(deadline));
  KVTRIE_RETURN_IF_ERROR(Sync(deadline));
  return tiers_->persistent() != nullptr ? tiers_->persistent()->Wipe(deadline) : Status();
}

v1::Tombstones CacheStore::tombstones() {
  const MutexLock lock(mutex_);
  return tombstones_.All();
}

std::vector<ModelUse> CacheStore::Models() {
  const MutexLock lock(mutex_);
  return catalog_->Models();
}

v1::ExplainResponse CacheStore::Explain(const Caller& caller, const Link& root, const Link& last_hit,
                                        std::span<const Link> next) {
  v1::ExplainResponse response;
  const MutexLock lock(mutex_);
  capacity_manager_.Expire();
  const Tenant& tenant = catalog_->TenantNamed(caller.tenant);
  response.set_knows_root(catalog_->BranchesAfter(tenant, root) > 0);
  response.set_branches(catalog_->BranchesAfter(tenant, last_hit));
  if (pending_writes_.AnyHolds(caller.tenant, next)) {
    response.set_fate(v1::FATE_ARRIVING);
  } else if (const auto ghost = capacity_manager_.ghosts().Find(caller.tenant, next)) {
    response.set_fate(ghost->fate);
    response.set_seconds_ago(std::chrono::duration<double>(Clock::now() - ghost->when).count());
  }
  for (const auto& [id, use] : tenant.models) *response.add_models() = use.label->model;
  return response;
}

}  // namespace kvtrie
