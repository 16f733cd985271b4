// CacheStore: what the rebalancer and operators ask of it.
#include <spdlog/spdlog.h>

#include <algorithm>

#include "services/shard/cache_store.h"

namespace kvtrie {

std::vector<Catalog::PlacementRange> CacheStore::Scan(Catalog::Cursor& cursor, size_t count) {
  const MutexLock lock(mutex_);
  return capacity_manager_.catalog().Scan(cursor, count);
}

std::vector<Catalog::PlacementRange> CacheStore::PlacementRangesOf(const Caller& caller,
                                                                   std::span<const BlockPath> paths) {
  std::vector<Catalog::PlacementRange> placements;
  const MutexLock lock(mutex_);
  for (const BlockPath& path : paths) {
    std::vector<PrefixTrie::Step> steps;
    capacity_manager_.catalog().TrieOf(caller.tenant).Walk(path, steps);
    if (!steps.empty()) placements.push_back({steps.front().segment, path.placement_key});
  }
  return placements;
}

std::vector<StoredEntry> CacheStore::SegmentsFrom(EntryId top) {
  std::vector<StoredEntry> segments;
  const MutexLock lock(mutex_);
  if (!capacity_manager_.catalog().Has(top)) return segments;
  const std::vector<EntryId> ids = capacity_manager_.catalog().TrieWith(top)->Subtree(top);
  segments.reserve(ids.size());
  for (const EntryId id : ids) segments.push_back({id, capacity_manager_.RecordOf(id)});
  return segments;
}

std::vector<uint64_t> CacheStore::PinsOf(EntryId id) {
  const MutexLock lock(mutex_);
  return capacity_manager_.PinsOf(id);
}

bool CacheStore::RemoveMoved(std::span<const EntryId> parents_first) {
  bool all = true;
  for (size_t left = parents_first.size(); left > 0; --left) {
    const EntryId id = parents_first[left - 1];
    const MutexLock lock(mutex_);
    if (!capacity_manager_.catalog().Has(id)) continue;
    const bool needed = capacity_manager_.IsLeased(id) || capacity_manager_.catalog().TrieWith(id)->HasChildren(id);
    if (!needed) capacity_manager_.Remove(id, v1::FATE_UNKNOWN);
    all = all && !needed;
  }
  return all;
}

uint64_t CacheStore::Drop(v1::Tombstone& tombstone) {
  if (tombstone.unix_microseconds() == 0) {
    const MutexLock lock(mutex_);
    tombstone.set_unix_microseconds(tombstones_.NextTime());
  }
  v1::Tombstones one;
  *one.add_tombstones() = tombstone;
  Drop(one);
  const MutexLock lock(mutex_);
  dropped_.wait(mutex_, [this]() KVTRIE_REQUIRES(mutex_) { return dropping_ == 0; });
  return tombstones_.RemovedBy(tombstone);
}

uint64_t CacheStore::Drop(const v1::Tombstones& tombstones) {
  const MutexLock lock(mutex_);
  const EntryId first_later = capacity_manager_.next_id();
  const std::vector<v1::Tombstone> news = tombstones_.Merge(tombstones, first_later);
  if (news.empty()) return 0;
  tiers_->PutRecord(kNodeRecord.entry, AsBytes(tombstones_.Serialise()));  // With it, a start finishes the drop.
  const auto covered = [&news](const Ownership& entry) {
    return std::ranges::any_of(news, [&](const v1::Tombstone& one) { return Tombstones::Covers(one, entry); });
  };
  pending_writes_.AbandonIf([&covered](const Record& record) { return covered(record.ownership()); },
                            Error(Code::kExhausted, "the model, the tenant or the salt was dropped during the write"));
  ++dropping_;
  // Matching a name is slow, and the salts are many.
  std::map<decltype(Ownership().key()), bool> verdicts;
  const auto doomed = [&](EntryId id, const Ownership& entry) {
    const auto may_cover = [&entry](const v1::Tombstone& one) { return Tombstones::MayHaveSalt(one, entry); };
    if (id >= first_later || std::ranges::none_of(news, may_cover)) return false;
    const auto [verdict, is_new] = verdicts.try_emplace(entry.key());
    if (is_new) verdict->second = covered(entry);
    return verdict->second;
  };
  const uint64_t removed = Sweep(doomed, v1::FATE_DROPPED);
  tombstones_.NoteRemoved(news, removed);
  if (--dropping_ == 0) drops_ = tombstones_.fingerprint();
  dropped_.notify_all();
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
  Catalog& catalog = capacity_manager_.catalog();
  uint64_t removed = 0;
  for (Catalog::Cursor cursor; !cursor.done; Pause()) {
    for (const EntryId id : catalog.Select(cursor, kSweptAtOnce, doomed)) {
      if (catalog.Has(id)) removed += capacity_manager_.Remove(id, fate);
    }
  }
  return removed;
}

Status CacheStore::Wipe(Deadline deadline) {
  KVTRIE_RETURN_IF_ERROR(Sync(deadline));
  return tiers_->persistent() != nullptr ? tiers_->persistent()->Wipe(deadline) : Status();
}

v1::Tombstones CacheStore::tombstones() {
  const MutexLock lock(mutex_);
  return tombstones_.All();
}

std::vector<ModelUse> CacheStore::Models() {
  const MutexLock lock(mutex_);
  return capacity_manager_.catalog().Models();
}

v1::ExplainResponse CacheStore::Explain(const Caller& caller, const Link& root, const Link& last_hit,
                                        std::span<const Link> next) {
  v1::ExplainResponse response;
  const MutexLock lock(mutex_);
  capacity_manager_.Expire();
  const PrefixTrie& trie = capacity_manager_.catalog().TrieOf(caller.tenant);
  response.set_knows_root(trie.BranchesAfter(root) > 0);
  response.set_branches(trie.BranchesAfter(last_hit));
  if (pending_writes_.AnyHolds(caller.tenant, next)) {
    response.set_fate(v1::FATE_ARRIVING);
  } else if (const auto ghost = capacity_manager_.ghosts().Find(caller.tenant, next)) {
    response.set_fate(ghost->fate);
    response.set_seconds_ago(std::chrono::duration<double>(Clock::now() - ghost->when).count());
  }
  for (const ModelUse& use : capacity_manager_.catalog().Models()) {
    if (use.tenant == caller.tenant) *response.add_models() = use.label->model;
  }
  return response;
}

}  // namespace kvtrie
