// The entries that are on their way in, and the readers that wait for them.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "common/async/signal.h"
#include "common/base/coverage.h"
#include "services/caller.h"
#include "services/shard/capacity_manager.h"

namespace kvtrie {

// See WriteTerms in cache.proto.
struct WriteTerms {
  std::shared_ptr<const ModelLabel> label;
  std::optional<std::chrono::milliseconds> ttl;
  uint64_t write_id = 0;
  bool hand_off = false;
  std::optional<uint64_t> mover_drops;
  SaltTag salt_tag = kUnknownSalt;
};

// A frame that a fetch can send.
struct Delivery {
  uint32_t path = 0;
  EntryId segment = kNoEntry;
  uint32_t matched_end = 0;
  StoredBlob blob;
};

// One fetch's wait for hand-offs.
struct Watch {
  Signal changed;
  std::vector<Delivery> ready;
  std::vector<SharedPendingWrite> watched;
  size_t awaited = 0;
  Status failure;
};

struct PendingWrite {
  struct Watcher {
    Watch* watch = nullptr;
    Delivery pattern;
  };

  EntryId id = kNoEntry;
  Record record;  // With the blobs that have arrived. Lookups read its tenant and its subject, which never change.
  std::shared_ptr<const WriteTerms> terms;
  EntryId follows = kNoEntry;
  Coverage announced{{}};
  size_t filling = 0;     // Blobs that are announced and have not arrived.
  uint64_t reserved = 0;  // Room that is still its own to give back.
  uint64_t promised = 0;  // Set aside for a hand-off, until it ends.
  std::optional<Status> ended;
  std::vector<Watcher> watchers;
};

// Its owner serialises the calls.
class PendingWrites {
 public:
  PendingWrites(CapacityManager& capacity_manager, NodeMetrics& metrics);

  // Begins an entry, or joins the segment that another stream of the same write has begun. It fails for a segment
  // whose profile is not here, or for a hand-off's Announce does. With `expected_bytes` it promises a hand-off that
  // much room, or else gives null.
  Result<SharedPendingWrite> Open(const Caller& caller, const std::variant<SegmentKey, Digest>& subject,
                                  std::shared_ptr<const WriteTerms> terms, EntryId follows, uint64_t expected_bytes);

  // Gives up segments of a hand-off, which may then open no others. The rest of it goes on.
  void Withdraw(const Caller& caller, uint64_t write_id, std::span<const SharedPendingWrite> segments);

  // Makes room for a blob, which is then filled and given to Append.
  Status Announce(PendingWrite& pending_write, const StoredBlob& blob);
  [[nodiscard]] EntryId SparedFor(const PendingWrite& pending_write);
  Status Append(PendingWrite& pending_write, const StoredBlob& blob, SharedBlob bytes);

  // False if another writer was first, which discards it.
  Result<bool> Commit(const SharedPendingWrite& pending_write);

  // Each does nothing for what has ended.
  void Abandon(const SharedPendingWrite& pending_write, const Status& reason);
  void AbandonWrite(const Caller& caller, uint64_t write_id);
  void Expire();

  // Their blobs go at once, even if readers wait for them.
  void AbandonIf(const std::function<bool(const Record&)>& doomed, const Status& reason);

  [[nodiscard]] bool AnyHolds(const std::string& tenant, std::span<const Link> links) const;

  // `pattern` has all but the blob. A watch must be ended before it is destroyed.
  static void AddToWatch(const SharedPendingWrite& pending_write, const Delivery& pattern, Watch& watch);
  [[nodiscard]] bool AwaitsOnlyWhatIsStored(const Watch& watch);
  void EndWatch(Watch& watch);

 private:
  using WriteName = std::pair<std::string, uint64_t>;
  using SegmentName = std::tuple<Link, uint32_t, Link>;

  // The streams that share a write id.
  struct JointWrite {
    Deadline expires;
    std::map<SegmentName, SharedPendingWrite> segments;
    bool failed = false;
    bool cut = false;  // All its streams are declined the same segments.
  };

  using Writes = std::map<WriteName, JointWrite>;

  Writes::iterator Join(const WriteName& name, Deadline expires);
  void Forget(Writes::iterator write);

  static SegmentName NameOf(const SegmentKey& key) {
    return {key.path.placement_key, key.begin, key.path.links().back()};
  }

  [[nodiscard]] bool CanPromise(const Caller& caller, uint64_t bytes);
  Tenant& OwnerOf(const Record& record) { return capacity_manager_->catalog().TenantNamed(record.tenant); }
  Shard& ShardOf(const Record& segment);
  void CountIn(const PendingWrite& pending_write);
  void CountOut(const PendingWrite& pending_write);
  bool AbandonLatestOf(const std::string& tenant);
  [[nodiscard]] bool IsDoubtful(const PendingWrite& pending_write);
  void End(const SharedPendingWrite& pending_write, const Status& status);
  void Unlist(const PendingWrite& pending_write);
  void DiscardUnlessWatched(const SharedPendingWrite& pending_write);
  void Discard(PendingWrite& pending_write);
  static std::vector<SharedPendingWrite> SegmentsOf(const JointWrite& write);

  CapacityManager* capacity_manager_;
  NodeMetrics* metrics_;
  const size_t most_;
  std::map<EntryId, SharedPendingWrite> open_;
  std::map<EntryId, SharedPendingWrite> only_watched_;  // Ended without being stored, and their blobs are still there.
  Writes writes_;
  std::map<std::string, size_t> counts_;  // Of those two, by tenant, but for what has a promise.
  size_t promises_ = 0;
  uint64_t promised_ = 0;
  std::map<std::string, uint64_t> promised_to_;
};

}  // namespace kvtrie
