// CacheStore: opening and writing.
#include "services/shard/cache_store.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/base/sleep.h"
#include "services/shard/stall_meter.h"
#include "services/storage/disk/disk_tier.h"

namespace kvtrie {
namespace {

// The longest that a put waits for the disk to take earlier ones.
constexpr auto kShedAfter = std::chrono::seconds(2);

}  // namespace

Result<std::unique_ptr<CacheStore>> CacheStore::Open(const NodeSettings& settings, NodeMetrics& metrics,
                                                     const Shares& shares) {
  if (settings.memory_bytes < kMinMemoryBytes)
    return Invalid("--memory must be at least ", kMinMemoryBytes / kMiB, "MiB");
  // An eighth is left for messages in transit, leases, unfinished writes and what the allocator keeps.
  const Learning learning = {settings.policy, LearningBytes(settings.policy, settings.memory_bytes)};
  const uint64_t memory_bytes = settings.memory_bytes - settings.memory_bytes / 8 - learning.bytes;
  if (settings.data_dirs.empty()) {
    return std::make_unique<CacheStore>(memory_bytes, nullptr, metrics, settings.ttl, learning, shares, *settings.time);
  }

  if (settings.disk_bytes / settings.data_dirs.size() < kMinDiskBytes)
    return Invalid("--disk must be at least ", kMinDiskBytes / kMiB, "MiB for each --data-dir");
  const DiskOptions options = {.folders = settings.data_dirs,
                               .bytes = settings.disk_bytes,
                               .memory_bytes = std::min(settings.memory_bytes / 8, 256 * kMiB),
                               .key_file = settings.disk_key,
                               .allow_missing_drives = settings.allow_missing_drives,
                               .bad_sector_timeout = settings.bad_sector_timeout,
                               .wipe_interval = settings.wipe_interval,
                               .tagger = TagsOfRecord};
  const auto open = [&]() -> Result<std::unique_ptr<CacheStore>> {
    Result<std::unique_ptr<Tier>> disk = OpenDiskTier(options, metrics);
    KVTRIE_RETURN_IF_ERROR(disk.status());
    if (settings.wrap_disk) *disk = settings.wrap_disk(std::move(*disk));
    auto store = std::make_unique<CacheStore>(memory_bytes - options.memory_bytes, *std::move(disk), metrics,
                                              settings.ttl, learning, shares, *settings.time);
    if (const Status loading = store->StartLoading(settings.entries_before_serving); !loading.ok())
      return Error(Code::kUnavailable, loading.message());
    return store;
  };
  // By the last attempt an error has either passed, or shown itself as a bad sector, or is the operator's to mend.
  constexpr int kAttemptsInTimeout = 10;
  for (int attempt = 0;; ++attempt) {
    Result<std::unique_ptr<CacheStore>> store = open();
    if (store.status().code() != Code::kUnavailable || attempt == 2 * kAttemptsInTimeout) return store;
    spdlog::warn("trying again: {}", store.status().message());
    std::this_thread::sleep_for(settings.bad_sector_timeout / kAttemptsInTimeout);
  }
}

CacheStore::CacheStore(uint64_t memory_bytes, std::unique_ptr<Tier> persistent, NodeMetrics& metrics,
                       std::chrono::milliseconds default_ttl, Learning learning, const Shares& shares,
                       const TimeSource& time)
    : metrics_(&metrics),
      default_ttl_(default_ttl),
      capacity_manager_(memory_bytes, std::move(persistent), learning, metrics, time),
      pending_writes_(capacity_manager_, metrics),
      retentions_(capacity_manager_.capacity() / 8, memory_bytes / 32, capacity_manager_.leases(), time, metrics),
      unlocked_(&capacity_manager_),
      catalog_(&capacity_manager_.catalog()),
      tiers_(&capacity_manager_.tiers()),
      capacity_(capacity_manager_.capacity()),
      tidier_([this](const std::stop_token& stop) { Tidy(stop); }) {
  SetShares(shares);
}

void CacheStore::SetShares(const Shares& shares) {
  const MutexLock lock(mutex_);
  capacity_manager_.SetShares(shares);
}

void CacheStore::Tidy(const std::stop_token& stop) {
  constexpr auto kInterval = std::chrono::milliseconds(100);
  constexpr auto kSaveInterval = std::chrono::minutes(5);
  StallMeter stalls(kInterval, Clock::now());
  Deadline next_save = After(kSaveInterval);
  for (Deadline next = After(kInterval); !stop.stop_requested();) {
    SleepUntil(stop, next);
    if (Passed(next_save)) {
      SaveLearned();
      next_save = After(kSaveInterval);
    }
    unlocked_->leases().Expire();
    const MutexLock lock(mutex_);
    metrics_->stalled_ratio.Set(stalls.Tick(Clock::now()));
    next = After(kInterval);
    while (!capacity_manager_.Expire() && !Passed(next)) Pause();
    while (retentions_.Expire() && !Passed(next)) Pause();
    if (tiers_->persistent() != nullptr) FollowDrives(*tiers_->persistent());
    pending_writes_.Expire();
    capacity_manager_.tiers().AdmitOverdue();
    capacity_manager_.ShowTenants();
  }
  SaveLearned();
}

// What lay on a lost drive goes first, so that nothing is evicted in its place.
void CacheStore::FollowDrives(const Tier& disk) {
  const uint64_t capacity = disk.capacity();
  if (capacity < capacity_manager_.capacity()) {
    const auto is_lost = [&disk](const Entry& entry) { return disk.HasLost(entry.id); };
    spdlog::error("a drive keeps failing, so the node goes on without it and its {} entries",
                  Sweep(is_lost, v1::FATE_DAMAGED));
  }
  capacity_manager_.SetCapacity(capacity);
}

std::optional<std::chrono::milliseconds> CacheStore::TtlFor(uint64_t milliseconds, bool or_default) const {
  constexpr uint64_t kLongest = std::chrono::milliseconds(std::chrono::years(100)).count();
  if (milliseconds != 0) return std::chrono::milliseconds(std::min(milliseconds, kLongest));
  return or_default && default_ttl_.count() != 0 ? std::optional(default_ttl_) : std::nullopt;
}

Result<SharedPendingWrite> CacheStore::BeginWrite(const Caller& caller, const std::variant<SegmentKey, Digest>& subject,
                                                  std::shared_ptr<const WriteTerms> terms, EntryId follows,
                                                  uint64_t expected_bytes) {
  const MutexLock lock(mutex_);
  if (terms->mover_drops.value_or(tombstones_.fingerprint()) != tombstones_.fingerprint()) {
    return Error(Code::kUnavailable, "the two nodes have not carried out the same drops yet");
  }
  return pending_writes_.Open(caller, subject, std::move(terms), follows, expected_bytes);
}

void CacheStore::Withdraw(const Caller& caller, uint64_t write_id, std::span<const SharedPendingWrite> segments) {
  const MutexLock lock(mutex_);
  pending_writes_.Withdraw(caller, write_id, segments);
}

Status CacheStore::CouldHold(uint64_t bytes) {
  const MutexLock lock(mutex_);
  return capacity_manager_.CouldHold(bytes);
}

Task<Result<std::shared_ptr<Blob>>> CacheStore::Reserve(const Caller& caller, PendingWrite& pending_write,
                                                        const StoredBlob& blob) {
  // A hand-off holds the others up while it waits, and any write holds up a stop.
  const Deadline deadline = std::min(caller.deadline, After(std::chrono::seconds(20)));
  // A hand-off is awaited, and a mover gives its own copy up.
  const bool may_shed = !pending_write.terms->hand_off && !pending_write.terms->mover_drops;
  for (const Deadline shed_at = After(kShedAfter); !unlocked_->MayQueue(blob.size, pending_write.terms->hand_off);) {
    if (Passed(deadline) || (may_shed && (Passed(shed_at) || tiers_->stalled_for() > kShedAfter))) {
      metrics_->shed_writes.Increment();
      co_return Error(Code::kExhausted, "the node's disk is behind with earlier writes");
    }
    co_await Sleep(std::chrono::milliseconds(1));
  }
  KVTRIE_CO_RETURN_IF_ERROR(Announce(pending_write, blob));
  for (std::optional<MemoryBudget::Priority> priority;;) {
    Result<std::shared_ptr<Blob>> bytes = TryAllocate(pending_write, blob);
    if (bytes.ok() || Passed(deadline)) co_return bytes;
    if (pending_write.terms->hand_off && !priority) priority.emplace(budget());
    co_await Sleep(std::chrono::milliseconds(1));
  }
}

Status CacheStore::Announce(PendingWrite& pending_write, const StoredBlob& blob) {
  const MutexLock lock(mutex_);
  return pending_writes_.Announce(pending_write, blob);
}

Result<std::shared_ptr<Blob>> CacheStore::TryAllocate(const PendingWrite& pending_write, const StoredBlob& blob) {
  if (tiers_->persistent() == nullptr) {
    const MutexLock lock(mutex_);
    capacity_manager_.EvictPastReaders(pending_write.record.tenant, blob.size,
                                       pending_writes_.SparedFor(pending_write));
  }
  return tiers_->Allocate(blob.size, Deadline(), pending_write.terms->hand_off);
}

Result<std::optional<bool>> CacheStore::Append(const SharedPendingWrite& pending_write, const StoredBlob& blob,
                                               SharedBlob bytes) {
  MutexLock lock(mutex_);
  KVTRIE_RETURN_IF_ERROR(pending_writes_.Append(*pending_write, blob, std::move(bytes)));
  const SegmentKey* key = pending_write->record.segment();
  if (key == nullptr || pending_write->filling > 0 || !pending_write->announced.complete()) return {std::nullopt};
  const Result<bool> stored = pending_writes_.Commit(pending_write);
  lock.unlock();
  // A mover cannot cut its segments anew, so one that has no place here must not end its stream.
  if (stored.status().code() == Code::kNotFound && pending_write->terms->mover_drops) return {false};
  KVTRIE_RETURN_IF_ERROR(stored.status());
  if (*stored && on_stored_) on_stored_(key->path.placement_key);
  return {*stored};
}

Status CacheStore::CommitProfile(const SharedPendingWrite& pending_write) {
  const MutexLock lock(mutex_);
  return pending_writes_.Commit(pending_write).status();
}

void CacheStore::Abandon(const Caller& caller, std::span<const SharedPendingWrite> pending_writes, uint64_t write_id) {
  const MutexLock lock(mutex_);
  if (write_id != 0) pending_writes_.AbandonWrite(caller, write_id);
  for (const SharedPendingWrite& pending_write : pending_writes) {
    if (pending_write) pending_writes_.Abandon(pending_write, Error(Code::kNotFound, "the write was given up"));
  }
}

}  // namespace kvtrie
