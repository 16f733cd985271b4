// CacheStore: taking up what the persistent tier holds.
#include <spdlog/spdlog.h>

#include "common/base/sleep.h"
#include "services/shard/cache_store.h"
#include "services/shard/route.h"

namespace kvtrie {

Status CacheStore::StartLoading(uint64_t entries_before_serving) {
  Tier& disk = *tiers_->persistent();
  const Result<ListedEntries> first = disk.List(kNoEntry);
  KVTRIE_RETURN_IF_ERROR(first.status());
  {
    const MutexLock lock(mutex_);
    // Without it, the node carries out again every drop that it hears of.
    if (const auto own = first->find(kNodeRecord.entry); own != first->end()) RestoreNodeRecord(own->second.record);
    drops_ = tombstones_.fingerprint();
    const auto microseconds = static_cast<EntryId>(std::chrono::microseconds(WallNow().time_since_epoch()).count());
    capacity_manager_.StartIdsAt(
        std::max({kIdsOfEntry * microseconds, tombstones_.first_free_entry(), disk.last_entry() + 1}));
    loader_ = std::make_unique<IndexLoader>(capacity_manager_, tombstones_, disk.last_entry() + 1);
    loading_ = true;
    metrics_->loading.Set(1);
  }
  KVTRIE_RETURN_IF_ERROR(LoadTagged({{kTagOfProfiles}}, Deadline::max()));
  EntryId next = LoadInTurn(*first);
  for (uint64_t count = first->size(); loading_ && count < entries_before_serving;) {
    const Result<ListedEntries> listed = disk.List(next);
    if (!listed.ok()) break;
    count += listed->size();
    next = LoadInTurn(*listed);
  }
  if (loading_) loader_thread_ = std::jthread([this, next](const std::stop_token& stop) { LoadRest(stop, next); });
  return {};
}

void CacheStore::LoadRest(const std::stop_token& stop, EntryId next) {
  spdlog::info("serving, while the rest of the index is loaded");
  for (bool warned = false; loading_ && !stop.stop_requested();) {
    const Result<ListedEntries> listed = tiers_->persistent()->List(next);
    if (listed.ok()) {
      next = LoadInTurn(*listed);
      continue;
    }
    if (!std::exchange(warned, true)) spdlog::warn("trying again to load the index: {}", listed.status().message());
    SleepUntil(stop, After(std::chrono::milliseconds(100)));
  }
}

EntryId CacheStore::LoadInTurn(const ListedEntries& listed) {
  const std::vector<IndexLoader::Parsed> entries = IndexLoader::Parse(listed);
  const bool ends = listed.empty() || listed.rbegin()->first >= tiers_->persistent()->last_entry();
  const MutexLock lock(mutex_);
  for (const IndexLoader::Parsed& entry : entries) {
    loader_->LoadInTurn(entry);
    entry.record.ok() ? mutex_.GiveWay() : Pause();
  }
  ends ? loader_->Finish() : loader_->SetRestAside();
  while (!capacity_manager_.Expire() || capacity_manager_.Fit()) Pause();  // The limits may have shrunk.
  if (!ends) return listed.rbegin()->first + 1;
  spdlog::info("the index is loaded, and holds {} entries", capacity_manager_.catalog().size());
  loader_.reset();
  loading_ = false;
  metrics_->loading.Set(0);
  changed_.notify_all();
  return kNoEntry;
}

Status CacheStore::LoadTagged(std::span<const uint64_t> tags, Deadline deadline) {
  MutexLock lock(mutex_);
  if (!loader_) return {};
  const EntryId first = loader_->next();
  lock.unlock();
  Status outcome;
  ListedEntries listed;
  for (const uint64_t tag : tags) {
    if (Passed(deadline)) {
      outcome = Error(Code::kDeadlineExceeded, "the time is up");
      break;
    }
    if (Status status = tiers_->persistent()->ListTagged(tag, first, listed); !status.ok()) outcome = std::move(status);
  }
  if (!outcome.ok()) outcome = Error(Code::kExhausted, "the index is still being loaded: ", outcome.message());
  if (listed.empty()) return outcome;
  const std::vector<IndexLoader::Parsed> entries = IndexLoader::Parse(listed);
  lock.lock();
  for (auto entry = entries.begin(); loader_ && entry != entries.end(); ++entry, mutex_.GiveWay())
    loader_->LoadEarly(*entry);
  return outcome;
}

Status CacheStore::LoadAlong(const Caller& caller, std::span<const BlockPath> paths) {
  if (!loading_) return {};
  std::vector<uint64_t> tags;
  FindRoutes(catalog_->shards(), {&TenantOf(caller), paths}, [&](size_t index, const Route& route) {
    const BlockPath& path = paths[index];
    if (route.end < path.range.end || path.range.size() == 0)
      tags.push_back(TagOfPlacementRange(caller.tenant, path.placement_key));
  });
  const Clock::time_point now = Clock::now();
  return LoadTagged(tags, now + (caller.deadline - now) / 2);
}

Status CacheStore::AwaitLoaded(Deadline deadline) {
  const MutexLock lock(mutex_);
  if (changed_.wait_until(mutex_, deadline, [this] { return !loading_; })) return {};
  return Error(Code::kDeadlineExceeded, "the node is still loading its index");
}

}  // namespace kvtrie
