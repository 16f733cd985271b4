// A node's contents.
#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <thread>

#include "common/base/mutex.h"
#include "kvtrie/v1/events.pb.h"
#include "services/settings.h"
#include "services/shard/index_loader.h"
#include "services/shard/pending_writes.h"
#include "services/shard/publications.h"
#include "services/shard/retentions.h"
#include "services/shard/tombstones.h"
#include "services/shard/visits.h"

namespace kvtrie {

namespace records::v1 {
class NodeRecord;
}

// See LookupRequest in cache.proto.
struct LookupTerms {
  v1::LookupRequest::Purpose purpose = v1::LookupRequest::PURPOSE_READ;
  std::optional<std::chrono::milliseconds> ttl;
  std::span<const uint64_t> pins;
  const v1::Retention* retention = nullptr;
  Clock::duration lease{};
  bool arriving = false;
  PathOrigins origins;
};

struct LookupAnswer {
  std::vector<BlockMatch> matches;
  uint64_t lease = 0;
  std::vector<std::pair<uint32_t, ProposedStamp>> stamps;  // As from Visits::Tell.
};

struct StoredEntry {
  EntryId id = kNoEntry;
  Record record;
};

// Any thread may call. What changes the index takes turns under one lock, in short steps. Lookups and fetches take only
// the locks of their shards and of their tenant's policy. No call waits for the disk with a lock.
class CacheStore {
 public:
  // Opens the data folder, if the settings name one, and begins to load its index.
  static Result<std::unique_ptr<CacheStore>> Open(const NodeSettings& settings, NodeMetrics& metrics,
                                                  const Shares& shares = {{kDefaultTenant, 1}});

  CacheStore(uint64_t memory_bytes, std::unique_ptr<Tier> persistent, NodeMetrics& metrics,
             std::chrono::milliseconds default_ttl = {}, Learning learning = {},
             const Shares& shares = {{kDefaultTenant, 1}}, const TimeSource& time = TimeSource::Real());

  void SetShares(const Shares& shares);

  // Meanwhile Lookup, Resolve and a Release of pins read the disk for what they need, and scans miss entries.
  [[nodiscard]] bool loading() const { return loading_; }
  Status AwaitLoaded(Deadline deadline);

  [[nodiscard]] uint64_t capacity() const { return capacity_; }
  [[nodiscard]] MemoryBudget& budget() const { return tiers_->budget(); }

  // What a caller's time to live comes to. Empty for none.
  [[nodiscard]] std::optional<std::chrono::milliseconds> TtlFor(uint64_t milliseconds, bool or_default = true) const;

  // Reading. These two fail only for pins, and while the index is being loaded.
  Result<LookupAnswer> Lookup(const Caller& caller, std::span<const BlockPath> paths, const LookupTerms& terms);
  Status Release(const Caller& caller, std::span<const uint64_t> leases, std::span<const uint64_t> pins);
  v1::ReleaseResponse EndRetention(const Caller& caller, const v1::RetentionEnd& end);
  std::optional<StoredEntry> FindProfile(const Caller& caller, const Digest& hash);

  // The stored segments of the paths, with no blob. They count as used. With a watch, that gets the frames of
  // hand-offs.
  std::vector<Delivery> Resolve(const Caller& caller, std::span<const BlockPath> paths, Watch* watch);
  Result<std::vector<Delivery>> FramesOf(const Delivery& segment);

  // The frames that have come. Empty once nothing more will. `overdue` if the watch has been quiet for a while.
  std::optional<std::vector<Delivery>> Poll(Watch& watch, bool overdue);

  // Fails if a hand-off was given up or overtaken.
  Status EndWatch(Watch& watch);

  // Null unless it is in memory.
  SharedBlob Find(EntryId id, const StoredBlob& blob) { return tiers_->Find({id, blob.index}); }
  bool InMemory(EntryId id, const StoredBlob& blob) { return tiers_->InMemory({id, blob.index}); }

  // Has the disk begin on an entry that is about to be read.
  void ReadAhead(EntryId id) const {
    if (tiers_->persistent() != nullptr) tiers_->persistent()->ReadAhead(id);
  }

  // An entry that turns out to be damaged or lost is dropped. After any other failure it stays.
  Result<SharedBlob> Read(const Caller& caller, EntryId id, const StoredBlob& blob, Verify verify = Verify::kHere);
  void DropDamaged(const Caller& caller, EntryId id, std::string_view cause);
  void DropIfDamaged(const Caller& caller, EntryId segment);  // It reads all frames.
  void Evict(const Caller& caller, EntryId id);

  // Writing: see Pending writes. Append commits a segment that it makes whole, and then returns whether it was stored.
  Result<SharedPendingWrite> BeginWrite(const Caller& caller, const std::variant<SegmentKey, Digest>& subject,
                                        std::shared_ptr<const WriteTerms> terms, EntryId follows = kNoEntry,
                                        uint64_t expected_bytes = 0);
  void Withdraw(const Caller& caller, uint64_t write_id, std::span<const SharedPendingWrite> segments);
  Status CouldHold(uint64_t bytes);
  Task<Result<std::shared_ptr<Blob>>> Reserve(const Caller& caller, PendingWrite& pending_write,
                                              const StoredBlob& blob);
  Result<std::optional<bool>> Append(const SharedPendingWrite& pending_write, const StoredBlob& blob, SharedBlob bytes);
  Status CommitProfile(const SharedPendingWrite& pending_write);
  void Abandon(const Caller& caller, std::span<const SharedPendingWrite> pending_writes, uint64_t write_id = 0);

  // Set it before the first write. It is called without the lock.
  void OnSegmentStored(std::function<void(const Link& placement_key)> listener) { on_stored_ = std::move(listener); }

  // Moving.
  std::vector<Catalog::PlacementRange> Scan(Catalog::Cursor& cursor, size_t count);
  std::vector<Catalog::PlacementRange> PlacementRangesOf(const Caller& caller, std::span<const BlockPath> paths);
  Result<std::vector<StoredEntry>> SegmentsFrom(EntryId top);  // Parents first. It reads their records.

  std::vector<uint64_t> PinsOf(EntryId id);

  // Removes segments that their owners have, unless they are leased or have gained children. False if any stays.
  bool RemoveMoved(std::span<const EntryId> parents_first);

  // Operating. A tombstone without a time gets one. Both return how many entries went. They work in steps, between
  // which other calls run, and the first also waits for the drops that others have begun.
  uint64_t Drop(v1::Tombstone& tombstone);
  uint64_t Drop(const v1::Tombstones& tombstones);
  uint64_t RemovedBy(const v1::Tombstone& tombstone);  // By now, with what the load has found of it.
  v1::Tombstones tombstones();
  [[nodiscard]] uint64_t drops() const { return drops_; }  // The fingerprint of those that are carried out whole.
  Status Sync(Deadline deadline) { return tiers_->Sync(deadline); }
  Status Wipe(Deadline deadline);  // Waits for the load and a Sync, and until no file holds what has gone.
  std::vector<ModelUse> Models();
  v1::ExplainResponse Explain(const Caller& caller, const Link& root, const Link& last_hit, std::span<const Link> next);

  // See events.proto. It works in steps, between which other calls run.
  void ReadEvents(const Caller& caller, const v1::PollRequest& request, v1::PollResponse& response);

  // Publishing. A publication without a time gets one, and its profile must be here.
  Result<v1::Publication> Publish(v1::Publication publication);
  void Publish(const v1::Publications& publications);
  v1::Publications publications(const std::string& tenant = "", const std::string& checkpoint = "");
  [[nodiscard]] uint64_t published() const { return published_; }  // Their fingerprint.
  std::vector<Publications::ProfileOfTenant> MissingProfiles();

  // Learning: see EvictionPolicy.
  void Restamp(const Caller& caller, const v1::RestampRequest& request);
  std::vector<std::string> tenants();
  std::optional<Learned> LearnedBy(const std::string& tenant);
  void Follow(const std::string& tenant, const Learned* merged);

 private:
  // store_learning.cpp
  void SaveLearned();
  void RestoreLearned(const records::v1::NodeRecord& record) KVTRIE_REQUIRES(mutex_);

  // store_publications.cpp. The first returns whether anything has changed.
  bool MergePublications(const v1::Publications& others) KVTRIE_REQUIRES(mutex_);
  void SaveNodeRecord() KVTRIE_REQUIRES(mutex_);
  void RestoreNodeRecord(ByteSpan bytes) KVTRIE_REQUIRES(mutex_);

  // store_loading.cpp. LoadInTurn returns the id to list next.
  Status StartLoading(uint64_t entries_before_serving);
  void LoadRest(const std::stop_token& stop, EntryId next);
  EntryId LoadInTurn(const ListedEntries& listed);
  Status LoadTagged(std::span<const uint64_t> tags, Deadline deadline);
  Status LoadAlong(const Caller& caller, std::span<const BlockPath> paths);

  // store_reads.cpp
  Tenant& TenantOf(const Caller& caller);
  void Expire(std::span<const EntryId> entries);
  Result<bool> Retain(const Caller& caller, std::vector<Entry*> entries, const LookupTerms& terms);
  Result<Record> RecordOf(EntryId id);
  void Forget(const Caller& caller, EntryId id, const Status& failure);

  Status Announce(PendingWrite& pending_write, const StoredBlob& blob);
  Result<std::shared_ptr<Blob>> TryAllocate(const PendingWrite& pending_write, const StoredBlob& blob);
  void Tidy(const std::stop_token& stop);
  void FollowDrives(const Tier& disk) KVTRIE_REQUIRES(mutex_);

  // Between the steps of a drop or an expiry: lets other calls in, and the disk catch up.
  void Pause() KVTRIE_REQUIRES(mutex_);

  // Removes entries, and lets go of the lock between its steps. Returns how many went.
  uint64_t Sweep(const Catalog::Filter& doomed, v1::Fate fate) KVTRIE_REQUIRES(mutex_);

  NodeMetrics* metrics_;
  const std::chrono::milliseconds default_ttl_;
  std::function<void(const Link&)> on_stored_;

  Mutex mutex_;  // It is taken before any other lock.
  CapacityManager capacity_manager_ KVTRIE_GUARDED_BY(mutex_);
  PendingWrites pending_writes_ KVTRIE_GUARDED_BY(mutex_);
  Retentions retentions_ KVTRIE_GUARDED_BY(mutex_);
  Tombstones tombstones_ KVTRIE_GUARDED_BY(mutex_);
  Publications publications_ KVTRIE_GUARDED_BY(mutex_);
  std::string saved_learned_ KVTRIE_GUARDED_BY(mutex_);  // That part of the node's record.
  int dropping_ KVTRIE_GUARDED_BY(mutex_) = 0;
  std::unique_ptr<IndexLoader> loader_ KVTRIE_GUARDED_BY(mutex_);
  std::condition_variable_any changed_;  // A drop or the load has ended.
  alignas(64) std::atomic<bool> loading_ = false;
  std::atomic<uint64_t> drops_ = 0;
  std::atomic<uint64_t> published_ = 0;
  CapacityManager* const unlocked_;  // These three are for the calls that any thread may make.
  Catalog* const catalog_;
  TieredStore* const tiers_;
  const uint64_t capacity_;
  std::jthread tidier_;
  std::jthread loader_thread_;
};

}  // namespace kvtrie
