#include "services/shard/capacity_manager.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>

namespace kvtrie {
namespace {

constexpr int kExpiredAtOnce = 4;

}  // namespace

// Leases and pins together leave a quarter of the capacity to new writes.
CapacityManager::CapacityManager(uint64_t memory_bytes, std::unique_ptr<Tier> persistent, Learning learning,
                                 NodeMetrics& metrics, const TimeSource& time)
    : metrics_(&metrics),
      time_(&time),
      tiers_(memory_bytes, std::move(persistent), metrics),
      capacity_(lasts() ? tiers_.persistent()->capacity() : memory_bytes),
      catalog_([this, learning](const std::string& tenant) {
        const double share = quotas_[tenant].share;
        return MakePolicy(share > 0 ? learning.policy : PolicyChoice::kLru,
                          static_cast<uint64_t>(share * static_cast<double>(learning.bytes)));
      }),
      leases_(capacity_ / 2, memory_bytes / 32, time),
      pins_(capacity_ / 4, memory_bytes / 8),
      ghosts_(memory_bytes / 256) {
  metrics.capacity_bytes.Set(static_cast<double>(capacity_));
}

void CapacityManager::SetShares(const Shares& shares) {
  quotas_.SetShares(shares);
  for (const auto& [tenant, share] : shares) metrics_->tenants.Add(tenant);
  ShowTenants();
}

void CapacityManager::ShowTenants() {
  for (const auto& [tenant, account] : quotas_.accounts()) {
    const TenantSeries* series = metrics_->tenants.Of(tenant);
    if (series == nullptr) continue;
    series->stored_bytes.Set(static_cast<double>(UsedBy(tenant)));
    series->quota_bytes.Set(std::floor(account.share * static_cast<double>(capacity_)));
    const PolicyState standing = catalog_.PolicyOf(tenant).standing();
    series->eviction_gain.Set(standing.gain);
    series->eviction_trust.Set(standing.trust);
  }
}

Status CapacityManager::Recover(Tombstones& tombstones) {
  if (!lasts()) return {};
  Result<std::map<BlobKey, uint64_t>> blobs = tiers_.persistent()->List(kNoEntry);
  KVTRIE_RETURN_IF_ERROR(blobs.status());
  if (const auto listed = blobs->extract(kNodeRecord)) {
    // Without it, the node carries out again every drop that it hears of.
    Bytes own(listed.mapped());
    const Status read = tiers_.persistent()->Read(kNodeRecord, own);
    if (read.code() == Code::kUnavailable) return read;
    if (read.ok()) tombstones.Restore(own);
  }
  // A rebuilt tier may list erased entries again. So drops are checked anew, and no id is used twice.
  next_id_ =
      std::max(kIdsOfEntry * static_cast<EntryId>(std::chrono::microseconds(WallNow().time_since_epoch()).count()),
               tombstones.first_free_entry());
  std::map<decltype(Ownership().key()), EntryId> dropped_below;
  const auto was_dropped = [&](EntryId id, const Record& record) {
    const auto [below, is_new] = dropped_below.try_emplace(record.ownership().key());
    if (is_new) below->second = tombstones.DroppedBelow(record.ownership());
    return id < below->second;
  };
  std::map<std::string, size_t> causes;
  std::vector<EntryId> unwanted;
  // In order of id, so that a segment comes after its parent and its profile.
  for (EntryId id = kNoEntry; id != UINT64_MAX;) {
    if (blobs->empty()) blobs = tiers_.persistent()->List(id + 1);
    KVTRIE_RETURN_IF_ERROR(blobs.status());
    if (blobs->empty()) break;
    id = blobs->begin()->first.entry;
    std::map<BlobKey, uint64_t> own;
    while (!blobs->empty() && blobs->begin()->first.entry == id) own.insert(own.end(), blobs->extract(blobs->begin()));
    next_id_ = std::max(next_id_, id + 1);
    if (const Status status = RecoverEntry(id, own, was_dropped); !status.ok()) {
      if (status.code() == Code::kUnavailable) return status;
      ++causes[status.message()];
      unwanted.push_back(id);
    }
  }
  tiers_.persistent()->NoteStarted();
  for (const EntryId id : unwanted) tiers_.Erase(id);
  for (const auto& [cause, count] : causes) spdlog::warn("dropping {} entries: {}", count, cause);
  while (!Expire()) continue;
  KVTRIE_RETURN_IF_ERROR(MakeRoom("", 0, kNoEntry));  // The limits may have shrunk.
  spdlog::info("the data folder holds {} entries", catalog_.size());
  return {};
}

Status CapacityManager::RecoverEntry(EntryId id, const std::map<BlobKey, uint64_t>& blobs,
                                     const std::function<bool(EntryId, const Record&)>& was_dropped) {
  const auto& [record_key, record_size] = *blobs.rbegin();
  if (record_key.index != BlobKey::kRecord)
    return Error(Code::kNotFound, "the write never finished, or its record is lost");
  Bytes bytes(record_size);
  KVTRIE_RETURN_IF_ERROR(tiers_.persistent()->Read(record_key, bytes));
  const Result<Record> record = Record::Parse(bytes);
  KVTRIE_RETURN_IF_ERROR(record.status());
  if (was_dropped(id, *record)) return Error(Code::kNotFound, "its model, its tenant or its salt was dropped");
  const auto is_there = [&](const StoredBlob& blob) {
    const auto found = blobs.find({id, blob.index});
    return found != blobs.end() && found->second == blob.size;
  };
  if (blobs.size() != record->blobs.size() + 1 || !std::ranges::all_of(record->blobs, is_there)) {
    return Damaged("a blob is missing");
  }
  const Result<bool> listed = List(id, *record, PrefixTrie::Overlap::kAllowed, kNoEntry, record_size);
  if (!listed.ok() || !*listed) return Error(Code::kNotFound, "it is stored twice, or what it follows is gone");
  Charge(record->tenant, 0, catalog_.CostOf(id));
  for (const uint64_t pin : record->pins) {
    const Status pinned = pins_.Add(record->tenant, /*share=*/1, pin, Costed({&id, 1})).status();
    if (!pinned.ok()) spdlog::warn("entry {} loses a pin: {}", id, pinned.message());
  }
  Account();
  return {};
}

uint64_t CapacityManager::CostOfBlob(uint64_t size) const {
  return lasts() ? tiers_.persistent()->CostOf(size) : size + Blob::kOverheadBytes;
}

uint64_t CapacityManager::CostOfRecord(EntryId id, size_t size) const {
  return lasts() ? tiers_.persistent()->CostOfRecord(id, size) : 0;
}

uint64_t CapacityManager::CostOf(EntryId id, const Record& record, size_t record_size) const {
  return record.bytes() + record.blobs.size() * CostOfBlob(0) + CostOfRecord(id, record_size);
}

Status CapacityManager::CouldHold(uint64_t bytes) const { return bytes > capacity_ ? NoCapacity() : Status(); }

Status CapacityManager::TakeCapacity(const std::string& tenant, uint64_t bytes, EntryId spared) {
  KVTRIE_RETURN_IF_ERROR(MakeRoom(tenant, bytes, spared));
  Charge(tenant, 0, bytes);
  Account();
  return {};
}

void CapacityManager::GiveCapacity(const std::string& tenant, uint64_t bytes) {
  Charge(tenant, bytes, 0);
  Account();
}

Status CapacityManager::MakeRoom(const std::string& writer, uint64_t bytes, EntryId spared) {
  // The index may take half of memory, which leaves the rest for blobs on their way to and from the disk.
  const uint64_t index_limit = tiers_.budget().limit() / (lasts() ? 2 : 1);
  const auto load_of = [&](const std::string& tenant) {
    if (index_bytes_ > index_limit) return static_cast<double>(IndexOf(tenant)) / static_cast<double>(index_limit);
    return static_cast<double>(UsedBy(tenant) + (tenant == writer ? bytes : 0)) / static_cast<double>(capacity_);
  };
  for (std::set<std::string> spent; used() + bytes > capacity_ || index_bytes_ > index_limit;) {
    const std::string* payer = quotas_.Payer(writer, load_of, spent);
    if (payer == nullptr) return NoCapacity();
    const bool paid = EvictOneOf(*payer, spared) || (*payer != writer && abandon_a_write_ && abandon_a_write_(*payer));
    if (!paid) spent.insert(*payer);
  }
  return {};
}

bool CapacityManager::EvictOneOf(const std::string& tenant, EntryId spared) {
  EvictionPolicy& policy = catalog_.PolicyOf(tenant);
  const uint64_t most_entries = catalog_.BytesOf(tenant) / Catalog::BytesFor(0);
  const bool keeps_pins = quotas_[tenant].share > 0;
  for (uint64_t passed_over = 0; passed_over <= most_entries; ++passed_over) {
    const EntryId victim = policy.Victim(spared);
    if (leases_.Holds(victim) || (keeps_pins && pins_.Holds(victim))) {
      policy.PassOver(victim);
      continue;
    }
    if (victim == kNoEntry || victim == spared) return false;
    metrics_->evicted_age.Observe(SecondsSince(catalog_.ListedAt(victim)));
    metrics_->evictions.Increment();
    if (const TenantSeries* series = metrics_->tenants.Of(tenant)) series->evictions.Increment();
    Remove(victim, v1::FATE_EVICTED);
    return true;
  }
  return false;
}

void CapacityManager::Charge(const std::string& tenant, uint64_t before, uint64_t after) {
  taken_ += after - before;
  quotas_[tenant].taken += after - before;
}

uint64_t CapacityManager::UsedBy(const std::string& tenant) {
  return quotas_[tenant].taken + (lasts() ? 0 : IndexOf(tenant));
}

void CapacityManager::EvictPastReaders(const std::string& tenant, uint64_t size, EntryId spared) {
  while (!lasts() && tiers_.budget().used() + CostOfBlob(size) > capacity_) {
    const uint64_t more_than_is_free = capacity_ - std::min(used(), capacity_) + 1;
    if (!MakeRoom(tenant, more_than_is_free, spared).ok()) return;
  }
}

Result<bool> CapacityManager::Add(EntryId id, const Record& record, PrefixTrie::Overlap overlap, EntryId follows,
                                  EntryId spared) {
  const std::string bytes = lasts() ? record.Serialise() : "";
  const uint64_t room = lasts() ? CostOfRecord(id, bytes.size()) : Catalog::BytesFor(record.blobs.size());
  KVTRIE_RETURN_IF_ERROR(TakeCapacity(record.tenant, room, spared));
  Result<bool> listed = List(id, record, overlap, follows, bytes.size());
  const bool recorded = listed.ok() && *listed && lasts();
  if (recorded) tiers_.PutRecord(id, AsBytes(bytes));
  GiveCapacity(record.tenant, recorded ? 0 : room);
  return listed;
}

Result<bool> CapacityManager::List(EntryId id, const Record& record, PrefixTrie::Overlap overlap, EntryId follows,
                                   size_t record_size) {
  Result<bool> added = catalog_.Add(id, record, overlap, follows);
  if (added.ok() && *added) catalog_.CostOf(id) = CostOf(id, record, record_size);
  return added;
}

size_t CapacityManager::Remove(EntryId id, v1::Fate fate) {
  const PrefixTrie* trie = catalog_.TrieWith(id);
  const std::string& tenant = catalog_.TenantOf(id);
  std::vector<EntryId> doomed = trie != nullptr ? trie->Subtree(id) : std::vector{id};
  std::ranges::reverse(doomed);
  for (const EntryId gone : doomed) {
    tiers_.Erase(gone);
    if (trie != nullptr && fate != v1::FATE_UNKNOWN) ghosts_.Add(tenant, trie->EntranceOf(gone), fate);
    pins_.Forget(tenant, gone);
    Charge(tenant, catalog_.CostOf(gone), 0);
    catalog_.Remove(gone);
  }
  Account();
  return doomed.size();
}

Record CapacityManager::RecordOf(EntryId id) const {
  Record record = catalog_.RecordOf(id);
  record.pins = pins_.Of(id);
  return record;
}

uint64_t CapacityManager::Lease(const std::string& tenant, std::span<const EntryId> entries, Clock::duration duration) {
  const uint64_t lease = leases_.Grant(tenant, quotas_[tenant].share, Costed(entries), duration);
  if (lease == 0 && !entries.empty()) metrics_->refused_leases.Increment();
  Account();
  return lease;
}

void CapacityManager::EndLease(const std::string& tenant, uint64_t lease) {
  leases_.Release(tenant, lease);
  Account();
}

Status CapacityManager::Pin(const std::string& tenant, uint64_t pin, std::span<const EntryId> entries) {
  const Result<std::vector<EntryId>> added = pins_.Add(tenant, quotas_[tenant].share, pin, Costed(entries));
  KVTRIE_RETURN_IF_ERROR(added.status());
  for (const EntryId id : *added) {
    tiers_.Admit(id);
    Rewrite(id);
  }
  Account();
  return {};
}

void CapacityManager::Unpin(const std::string& tenant, uint64_t pin) {
  for (const EntryId id : pins_.Remove(tenant, pin)) {
    catalog_.SetExpiry(id, catalog_.ExpiryOf(id));  // Its time may have come while it was pinned.
    Rewrite(id);
  }
  Account();
}

void CapacityManager::KeepUntil(std::span<const EntryId> entries, WallTime expires) {
  for (const EntryId id : entries) {
    if (catalog_.ExpiryOf(id) >= expires) continue;
    catalog_.SetExpiry(id, expires);
    Rewrite(id);
  }
}

bool CapacityManager::Expire() {
  const uint64_t leased = leases_.held_bytes();
  leases_.Expire();
  if (leases_.held_bytes() != leased) Account();
  for (int count = 0; count < kExpiredAtOnce; ++count) {
    const EntryId id = catalog_.NextExpired(now());
    if (id == kNoEntry) return true;
    if (!pins_.Holds(id)) Count(metrics_->expirations, Remove(id, v1::FATE_EXPIRED));
  }
  return false;
}

void CapacityManager::ExpireAlong(const std::string& tenant, std::span<const BlockPath> paths) {
  if (Expire()) return;
  const WallTime time = now();
  std::vector<PrefixTrie::Step> steps;
  const auto is_due = [&](const PrefixTrie::Step& step) {
    return catalog_.ExpiryOf(step.segment) <= time && !pins_.Holds(step.segment);
  };
  for (const BlockPath& path : paths) {
    // Without one segment, the walk may find others.
    while (true) {
      steps.clear();
      catalog_.TrieOf(tenant).Walk(path, steps);
      const auto due = std::ranges::find_if(steps, is_due);
      if (due == steps.end()) break;
      Count(metrics_->expirations, Remove(due->segment, v1::FATE_EXPIRED));
    }
  }
}

void CapacityManager::SetCapacity(uint64_t capacity) {
  capacity_ = capacity;
  metrics_->capacity_bytes.Set(static_cast<double>(capacity));
}

EntryId CapacityManager::NewId() {
  const EntryId id = lasts() ? tiers_.persistent()->Place(next_id_) : next_id_;
  next_id_ = id + 1;
  return id;
}

std::vector<CostedEntry> CapacityManager::Costed(std::span<const EntryId> entries) {
  std::vector<CostedEntry> costed(entries.size());
  std::ranges::transform(entries, costed.begin(), [this](EntryId id) { return CostedEntry{id, catalog_.CostOf(id)}; });
  return costed;
}

// A record that grows may go past the capacity, which the next write makes up for.
void CapacityManager::Rewrite(EntryId id) {
  if (!lasts()) return;
  const Record record = RecordOf(id);
  const std::string bytes = record.Serialise();
  const uint64_t cost = CostOf(id, record, bytes.size());
  Charge(record.tenant, std::exchange(catalog_.CostOf(id), cost), cost);
  tiers_.PutRecord(id, AsBytes(bytes));
}

Status CapacityManager::NoCapacity() const {
  return Error(Code::kExhausted, "the write does not fit in the ", capacity_, " bytes that ",
               lasts() ? "--disk" : "--memory", " leaves for entries",
               quotas_.accounts().size() > 1 ? ", beside the other tenants' quotas" : "");
}

void CapacityManager::Account() {
  const uint64_t before = std::exchange(index_bytes_, catalog_.bytes() + pins_.memory_bytes());
  if (index_bytes_ > before) tiers_.budget().Overdraw(index_bytes_ - before);
  if (index_bytes_ < before) tiers_.budget().Give(before - index_bytes_);
  metrics_->entries.Set(static_cast<double>(catalog_.size()));
  metrics_->segments.Set(static_cast<double>(catalog_.segments()));
  metrics_->stored_bytes.Set(static_cast<double>(used()));
  metrics_->leased_bytes.Set(static_cast<double>(leases_.held_bytes()));
  metrics_->pinned_bytes.Set(static_cast<double>(pins_.held_bytes()));
}

}  // namespace kvtrie
