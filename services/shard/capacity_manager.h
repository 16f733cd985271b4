// The entries that are whole: the catalog and the tiers, kept in step and inside the limits.
#pragma once

#include <memory>

#include "services/eviction/choice.h"
#include "services/shard/catalog.h"
#include "services/shard/ghosts.h"
#include "services/shard/pins.h"
#include "services/shard/quotas.h"
#include "services/storage/tiered_store.h"

namespace kvtrie {

// The policy, and the memory that all tenants' policies together may learn in.
struct Learning {
  PolicyChoice policy = PolicyChoice::kReuse;
  uint64_t bytes = 0;
};

// Its owner serialises the calls, except those to tiers(), leases() and now(), and what the catalog allows.
class CapacityManager {
 public:
  CapacityManager(uint64_t memory_bytes, std::unique_ptr<Tier> persistent, Learning learning, NodeMetrics& metrics,
                  const TimeSource& time = TimeSource::Real());

  // For a tenant that is over its share and has nothing to evict. The function returns false if it has no write either.
  void OnDebt(std::function<bool(const std::string& tenant)> abandon_a_write) {
    abandon_a_write_ = std::move(abandon_a_write);
  }

  void SetShares(const Shares& shares);
  void ShowTenants();
  [[nodiscard]] std::vector<std::string> tenants() const;

  [[nodiscard]] TieredStore& tiers() { return tiers_; }
  [[nodiscard]] Catalog& catalog() { return catalog_; }
  [[nodiscard]] Leases& leases() { return leases_; }
  [[nodiscard]] Ghosts& ghosts() { return ghosts_; }
  [[nodiscard]] uint64_t capacity() const { return capacity_; }

  [[nodiscard]] WallTime now() const { return time_->WallNow(); }

  // What could be evicted to make room.
  [[nodiscard]] uint64_t unheld();

  void StartIdsAt(EntryId first) { next_id_ = first; }
  EntryId NewId();
  [[nodiscard]] EntryId next_id() const { return next_id_; }

  [[nodiscard]] uint64_t CostOfBlob(uint64_t size) const;

  // Fails if that much could never fit, so that nothing is evicted for it in vain.
  [[nodiscard]] Status CouldHold(uint64_t bytes) const;
  [[nodiscard]] Status CouldAllocate(uint64_t size) const {
    return tiers_.CouldAllocate(size, lasts() ? index_bytes_.load() : 0);
  }

  // Any thread may call.
  [[nodiscard]] bool MayQueue(uint64_t size, bool hand_off) { return tiers_.MayQueue(size, hand_off, index_bytes_); }

  // Evicts until `bytes` fit, and takes them. It evicts of the tenant's own entries until the turn comes to `spared`,
  // and of the others' while they are over their shares.
  Status TakeCapacity(const std::string& tenant, uint64_t bytes, EntryId spared);
  void GiveCapacity(const std::string& tenant, uint64_t bytes);

  // An evicted blob keeps its memory while a reader has it. This evicts more instead, until a blob of `size` fits.
  void EvictPastReaders(const std::string& tenant, uint64_t size, EntryId spared);

  // Lists an entry whose blobs are in the tiers, with their room taken. False if another was first.
  Result<bool> Add(EntryId id, const Record& record, PrefixTrie::Overlap overlap, EntryId follows, EntryId spared);

  // Sets that much aside for the entries that are yet to be loaded, as far as it is free.
  void SetUnloaded(uint64_t bytes);

  // Lists an entry that the persistent tier has, whatever the limits. Fit then evicts one. False once none need go.
  Status Load(EntryId id, const Record& record, size_t record_size, size_t retention_size);
  bool Fit();

  // Removes an entry and those that cannot be read without it. Returns how many that are. FATE_UNKNOWN leaves no ghost.
  size_t Remove(Entry& entry, v1::Fate fate, Catalog::Leased leased = Catalog::Leased::kRemove);

  // Each of these takes the whole way from the start of a placement range, since an entry goes with the one before it.
  Status Pin(const std::string& tenant, uint64_t pin, std::span<Entry* const> entries);
  void KeepUntil(std::span<Entry* const> entries, WallTime expires);

  [[nodiscard]] std::vector<uint64_t> PinsOf(EntryId id) const { return pins_.Of(id); }
  void Unpin(const std::string& tenant, uint64_t pin);

  // Removes a few of the entries whose time has come. False if more are left.
  bool Expire();

  // The same for those that a request has met, so that it finds nothing that has expired however much has.
  void Expire(std::span<const EntryId> entries);

  // The persistent tier's, which falls when a drive is lost and rises if that comes back.
  void SetCapacity(uint64_t capacity);

 private:
  Status MakeRoom(const std::string& writer, uint64_t bytes, EntryId spared);
  // The index may take half of memory, which leaves the rest for blobs on their way to and from the disk.
  [[nodiscard]] uint64_t index_limit() { return tiers_.budget().limit() / (lasts() ? 2 : 1); }
  [[nodiscard]] bool Fits(uint64_t bytes) { return used() + bytes <= capacity_ && index_bytes_ <= index_limit(); }
  bool FreeSome(const std::string& writer, uint64_t bytes, EntryId spared);
  bool EvictOneOf(const std::string& name, EntryId spared);
  void Charge(const std::string& tenant, uint64_t before, uint64_t after);
  uint64_t UsedBy(const std::string& tenant);
  uint64_t IndexOf(const std::string& tenant) { return catalog_.TenantNamed(tenant).bytes + pins_.MemoryOf(tenant); }
  [[nodiscard]] uint64_t CostOfRecord(EntryId id, size_t size) const;
  [[nodiscard]] uint64_t CostOfRetention(const Entry& entry) const;
  [[nodiscard]] uint64_t CostOf(EntryId id, const Record& record, size_t record_size) const;
  void StoreRetention(Entry& entry);
  [[nodiscard]] bool lasts() const { return tiers_.persistent() != nullptr; }
  [[nodiscard]] Status NoCapacity() const;

  // Where memory is the only tier, the index competes with the blobs.
  [[nodiscard]] uint64_t used() const { return taken_ + (lasts() ? unloaded_ : index_bytes_.load()); }

  // Brings the memory budget and the gauges up to date.
  void Account();

  NodeMetrics* metrics_;
  const TimeSource* time_;
  TieredStore tiers_;
  uint64_t capacity_;  // Of the persistent tier, or of memory where there is none.
  Quotas quotas_;
  std::function<bool(const std::string&)> abandon_a_write_;
  Catalog catalog_;
  Leases leases_;
  Pins pins_;
  Ghosts ghosts_;
  uint64_t taken_ = 0;                     // Of capacity_, by entries and by writes under way.
  uint64_t unloaded_ = 0;                  // Likewise, by entries that are yet to be loaded.
  std::atomic<uint64_t> index_bytes_ = 0;  // Of memory, by the catalog and the pins.
  EntryId next_id_ = kNoEntry + 1;
};

}  // namespace kvtrie
