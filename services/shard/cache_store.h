// A node's contents, behind one lock.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "services/settings.h"
#include "services/shard/pending_writes.h"
#include "services/shard/tombstones.h"
#include "services/shard/visits.h"

namespace kvtrie {

// See LookupRequest in cache.proto.
struct LookupTerms {
  v1::LookupRequest::Purpose purpose = v1::LookupRequest::PURPOSE_READ;
  std::optional<std::chrono::milliseconds> ttl;
  std::span<const uint64_t> pins;
  Clock::duration lease{};
  bool arriving = false;
  PathOrigins origins;
};

struct LookupAnswer {
  std::vector<BlockMatch> matches;
  uint64_t lease = 0;
};

struct StoredEntry {
  EntryId id = kNoEntry;
  Record record;
};

// Any thread may call. Only Read, Reserve, Await and Sync wait, and none of them holds the lock meanwhile.
class CacheStore {
 public:
  // Opens the data folder, if the settings name one, and takes up what it holds.
  static Result<std::unique_ptr<CacheStore>> Open(const NodeSettings& settings, NodeMetrics& metrics,
                                                  const Shares& shares = {{kDefaultTenant, 1}});

  CacheStore(uint64_t memory_bytes, std::unique_ptr<Tier> persistent, NodeMetrics& metrics,
             std::chrono::milliseconds default_ttl = {}, Learning learning = {},
             const Shares& shares = {{kDefaultTenant, 1}});

  void SetShares(const Shares& shares);

  [[nodiscard]] uint64_t capacity() const { return capacity_manager_.capacity(); }

  // What a caller's time to live comes to. Empty for none.
  [[nodiscard]] std::optional<std::chrono::milliseconds> TtlFor(uint64_t milliseconds, bool or_default = true) const;

  // Reading. It fails only for pins.
  Result<LookupAnswer> Lookup(const Caller& caller, std::span<const BlockPath> paths, const LookupTerms& terms);
  void Release(const Caller& caller, std::span<const uint64_t> leases, std::span<const uint64_t> pins);
  std::optional<StoredEntry> FindProfile(const Caller& caller, const Digest& hash);

  // The stored segments of the paths, with no blob. They count as used. With a watch, that gets the frames of
  // hand-offs.
  std::vector<Delivery> Resolve(const Caller& caller, std::span<const BlockPath> paths, Watch* watch);
  Result<std::vector<Delivery>> FramesOf(const Delivery& segment);

  // The frames that have come, or none by `until`. Empty once nothing more will come.
  std::optional<std::vector<Delivery>> Await(Watch& watch, Deadline until);

  // Fails if a hand-off was given up or overtaken.
  Status EndWatch(Watch& watch);

  // An entry that turns out to be damaged or lost is dropped. After any other failure it stays.
  Result<SharedBlob> Read(const Caller& caller, EntryId id, const StoredBlob& blob, Verify verify = Verify::kHere);
  void DropDamaged(const Caller& caller, EntryId id, std::string_view cause);
  void DropIfDamaged(const Caller& caller, EntryId segment);  // It reads all frames.
  void Evict(const Caller& caller, EntryId id);

  // Writing: see Pending writes. Append commits a segment that it makes whole, and then returns whether it was stored.
  Result<SharedPendingWrite> BeginWrite(const Caller& caller, const std::variant<SegmentKey, Digest>& subject,
                                        std::shared_ptr<const WriteTerms> terms, EntryId follows = kNoEntry);
  [[nodiscard]] Status CouldHold(uint64_t bytes) const { return capacity_manager_.CouldHold(bytes); }
  Result<std::shared_ptr<Blob>> Reserve(const Caller& caller, PendingWrite& pending_write, const StoredBlob& blob);
  Result<std::optional<bool>> Append(const SharedPendingWrite& pending_write, const StoredBlob& blob, SharedBlob bytes);
  Status CommitProfile(const SharedPendingWrite& pending_write);
  void Abandon(const Caller& caller, std::span<const SharedPendingWrite> pending_writes, uint64_t write_id = 0);

  // Set it before the first write. It is called without the lock.
  void OnSegmentStored(std::function<void(const Link& placement_key)> listener) { on_stored_ = std::move(listener); }

  // Moving.
  std::vector<Catalog::PlacementRange> Scan(Catalog::Cursor& cursor, size_t count);
  std::vector<Catalog::PlacementRange> PlacementRangesOf(const Caller& caller, std::span<const BlockPath> paths);
  std::vector<StoredEntry> SegmentsFrom(EntryId top);  // Parents first.

  std::vector<uint64_t> PinsOf(EntryId id);

  // Removes segments that their owners have, unless they are leased or have gained children. False if any stays.
  bool RemoveMoved(std::span<const EntryId> parents_first);

  // Operating. A tombstone without a time gets one. Both return how many entries went.
  uint64_t Drop(v1::Tombstone& tombstone);
  uint64_t Drop(const v1::Tombstones& tombstones);
  v1::Tombstones tombstones();
  [[nodiscard]] uint64_t drops() const { return tombstones_.fingerprint(); }
  Status Sync(Deadline deadline) { return capacity_manager_.tiers().Sync(deadline); }
  std::vector<ModelUse> Models();
  v1::ExplainResponse Explain(const Caller& caller, const Link& root, const Link& last_hit, std::span<const Link> next);

 private:
  Status Recover();
  void Tidy(const std::stop_token& stop);

  NodeMetrics* metrics_;
  const std::chrono::milliseconds default_ttl_;
  std::function<void(const Link&)> on_stored_;

  std::mutex mutex_;  // Guards the rest, but for the tombstones' fingerprint. It is taken before any lock of the tiers.
  CapacityManager capacity_manager_;
  PendingWrites pending_writes_;
  Tombstones tombstones_;
  std::jthread tidier_;
};

}  // namespace kvtrie
