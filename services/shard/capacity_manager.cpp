#include "services/shard/capacity_manager.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>
#include <utility>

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
      catalog_(index_limit(),
               [this, learning](const std::string& tenant, EvictableFinder find) {
                 const double share = quotas_[tenant].share;
                 return MakePolicy(share > 0 ? learning.policy : PolicyChoice::kLru,
                                   static_cast<uint64_t>(share * static_cast<double>(learning.bytes)), std::move(find));
               }),
      leases_(capacity_ / 2, memory_bytes / 32, time, metrics),
      pins_(capacity_ / 4, memory_bytes / 8),
      ghosts_(memory_bytes / 256) {
  metrics.capacity_bytes.Set(static_cast<double>(capacity_));
}

void CapacityManager::SetShares(const Shares& shares) {
  quotas_.SetShares(shares);
  for (const auto& [tenant, share] : shares) metrics_->tenants.Add(tenant);
  for (const auto& [tenant, account] : quotas_.accounts()) catalog_.TenantNamed(tenant).leases.share = account.share;
  ShowTenants();
}

std::vector<std::string> CapacityManager::tenants() const {
  std::vector<std::string> names;
  for (const auto& [tenant, account] : quotas_.accounts()) names.push_back(tenant);
  return names;
}

uint64_t CapacityManager::unheld() {
  uint64_t held = pins_.held_bytes();
  for (const auto& [tenant, account] : quotas_.accounts())
    held += static_cast<uint64_t>(std::max<int64_t>(catalog_.TenantNamed(tenant).leases.capacity, 0));
  return capacity_ - std::min(capacity_, held);
}

void CapacityManager::ShowTenants() {
  for (const auto& [tenant, account] : quotas_.accounts()) {
    const TenantSeries* series = metrics_->tenants.Of(tenant);
    if (series == nullptr) continue;
    series->stored_bytes.Set(static_cast<double>(UsedBy(tenant)));
    series->quota_bytes.Set(std::floor(account.share * static_cast<double>(capacity_)));
    const PolicyState standing = catalog_.TenantNamed(tenant).policy.Lock()->standing();
    series->eviction_gain.Set(standing.gain);
    series->eviction_trust.Set(standing.trust);
  }
}

// Which entries should go, and whose, shows only once all are loaded. Until then, writers borrow the room for garbage.
void CapacityManager::SetUnloaded(uint64_t bytes) {
  bytes -= std::min(bytes, capacity_ / 8);
  unloaded_ = std::min(bytes, capacity_ - std::min(taken_, capacity_));
  Account();
}

Status CapacityManager::Load(EntryId id, const Record& record, size_t record_size, size_t retention_size) {
  const Result<Entry*> added =
      catalog_.Add(record, {id, CostOf(id, record, record_size), static_cast<uint32_t>(record_size),
                            PrefixTrie::Overlap::kAllowed, kNoEntry, /*reloaded=*/true});
  if (!added.ok() || *added == nullptr) return Error(Code::kNotFound, "it is stored twice, or what it follows is gone");
  Entry& entry = **added;
  entry.retention_size = static_cast<uint16_t>(retention_size);
  const uint64_t cost = entry.cost + CostOfRetention(entry);
  Charge(record.tenant, 0, cost);
  unloaded_ -= std::min(unloaded_, cost);
  for (const uint64_t pin : record.pins) {
    // Those that were made during the load may have taken one share already.
    const Status pinned = pins_.Add(record.tenant, /*share=*/2, pin, {{{id, entry.cost}}}).status();
    if (!pinned.ok()) spdlog::warn("entry {} loses a pin: {}", id, pinned.message());
  }
  entry.pinned = pins_.Holds(id);
  Account();
  return {};
}

bool CapacityManager::Fit() { return !Fits(0) && FreeSome("", 0, kNoEntry); }

uint64_t CapacityManager::CostOfBlob(uint64_t size) const {
  return lasts() ? tiers_.persistent()->CostOf(size) : size + Blob::kOverheadBytes;
}

uint64_t CapacityManager::CostOfRecord(EntryId id, size_t size) const {
  return lasts() ? tiers_.persistent()->CostOfRecord(id, size) : CostOfBlob(size);
}

uint64_t CapacityManager::CostOfRetention(const Entry& entry) const {
  return entry.retention_size == 0 ? 0 : CostOfRecord(entry.id, entry.retention_size);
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
  while (!Fits(bytes)) {
    if (!FreeSome(writer, bytes, spared)) return NoCapacity();
  }
  return {};
}

bool CapacityManager::FreeSome(const std::string& writer, uint64_t bytes, EntryId spared) {
  const auto load_of = [&](const std::string& tenant) {
    if (index_bytes_ > index_limit()) return static_cast<double>(IndexOf(tenant)) / static_cast<double>(index_limit());
    return static_cast<double>(UsedBy(tenant) + (tenant == writer ? bytes : 0)) / static_cast<double>(capacity_);
  };
  for (std::set<std::string> spent;;) {
    const std::string* payer = quotas_.Payer(writer, load_of, spent);
    if (payer == nullptr) return false;
    if (EvictOneOf(*payer, spared) || (*payer != writer && abandon_a_write_ && abandon_a_write_(*payer))) return true;
    spent.insert(*payer);
  }
}

bool CapacityManager::EvictOneOf(const std::string& name, EntryId spared) {
  Tenant& tenant = catalog_.TenantNamed(name);
  const bool keeps_pins = quotas_[name].share > 0;
  bool leases_are_current = false;
  for (uint64_t passed_over = 0; passed_over <= tenant.entries; ++passed_over) {
    auto* const victim = static_cast<Entry*>(tenant.policy.Lock()->Victim(spared));
    if (victim == nullptr) return false;
    if (victim->leases > 0 && !std::exchange(leases_are_current, true)) leases_.Expire();
    if (victim->leases == 0 && !(keeps_pins && victim->pinned)) {
      if (victim->id == spared) return false;
      const double age = catalog_.AgeOf(*victim);
      if (Remove(*victim, v1::FATE_EVICTED, Catalog::Leased::kSpare) > 0) {
        metrics_->evicted_age.Observe(age);
        metrics_->evictions.Increment();
        if (const TenantSeries* series = metrics_->tenants.Of(name)) series->evictions.Increment();
        return true;
      }
    }
    tenant.policy.Lock()->PassOver(*victim);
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
  const std::string bytes = record.Serialise(lasts() ? Record::Label::kIncluded : Record::Label::kLeftOut);
  const uint64_t of_record = CostOfRecord(id, bytes.size());
  const uint64_t of_index = lasts() ? 0 : Catalog::BytesFor(record);
  KVTRIE_RETURN_IF_ERROR(TakeCapacity(record.tenant, of_record + of_index, spared));
  const Result<Entry*> added = catalog_.Add(
      record, {id, CostOf(id, record, bytes.size()), static_cast<uint32_t>(bytes.size()), overlap, follows});
  const bool stored = added.ok() && *added != nullptr;
  if (stored) tiers_.Put({id, BlobKey::kRecord}, tiers_.Copy(AsBytes(bytes)));
  GiveCapacity(record.tenant, of_index + (stored ? 0 : of_record));
  KVTRIE_RETURN_IF_ERROR(added.status());
  return stored;
}

size_t CapacityManager::Remove(Entry& entry, v1::Fate fate, Catalog::Leased leased) {
  const std::string& tenant = entry.kind->tenant->name;
  const std::vector<Entry::Reference> removed = catalog_.Remove(entry, leased);
  for (const Entry::Reference& gone : removed) {
    tiers_.Erase(gone->id);
    if (gone->is_segment() && fate != v1::FATE_UNKNOWN) ghosts_.Add(tenant, gone->entrance(), fate);
    if (gone->pinned) pins_.Forget(tenant, gone->id);
    Charge(tenant, gone->cost + CostOfRetention(*gone), 0);
  }
  Account();
  return removed.size();
}

Status CapacityManager::Pin(const std::string& tenant, uint64_t pin, std::span<Entry* const> entries) {
  std::vector<CostedEntry> costed(entries.size());
  std::ranges::transform(entries, costed.begin(), [](const Entry* one) { return CostedEntry{one->id, one->cost}; });
  const Result<std::vector<EntryId>> added = pins_.Add(tenant, quotas_[tenant].share, pin, costed);
  KVTRIE_RETURN_IF_ERROR(added.status());
  for (const EntryId id : *added) {
    Entry& entry = *catalog_.Find(id);
    entry.pinned = true;
    tiers_.Admit(id);
    StoreRetention(entry);
  }
  Account();
  return {};
}

void CapacityManager::Unpin(const std::string& tenant, uint64_t pin) {
  for (const EntryId id : pins_.Remove(tenant, pin)) {
    Entry& entry = *catalog_.Find(id);
    entry.pinned = pins_.Holds(id);
    catalog_.SetExpiry(entry, entry.expires);  // Its time may have come while it was pinned.
    StoreRetention(entry);
  }
  Account();
}

void CapacityManager::KeepUntil(std::span<Entry* const> entries, WallTime expires) {
  for (Entry* const entry : entries) {
    if (entry->expires.load() >= expires) continue;
    catalog_.SetExpiry(*entry, expires);
    StoreRetention(*entry);
  }
}

bool CapacityManager::Expire() {
  for (int count = 0; count < kExpiredAtOnce; ++count) {
    Entry* const entry = catalog_.NextExpired(now());
    if (entry == nullptr) return true;
    if (!entry->pinned) Count(metrics_->expirations, Remove(*entry, v1::FATE_EXPIRED));
  }
  return false;
}

void CapacityManager::Expire(std::span<const EntryId> entries) {
  for (const EntryId id : entries) {
    if (Entry* const entry = catalog_.Find(id); entry != nullptr && entry->HasExpiredBy(now()))
      Count(metrics_->expirations, Remove(*entry, v1::FATE_EXPIRED));
  }
}

void CapacityManager::SetCapacity(uint64_t capacity) {
  if (std::exchange(capacity_, capacity) > capacity) SetUnloaded(unloaded_);
  metrics_->capacity_bytes.Set(static_cast<double>(capacity));
}

EntryId CapacityManager::NewId() {
  const EntryId id = lasts() ? tiers_.persistent()->Place(next_id_) : next_id_;
  next_id_ = id + 1;
  return id;
}

// It may go past the capacity, which the next write makes up for.
void CapacityManager::StoreRetention(Entry& entry) {
  if (!lasts()) return;
  const std::string& tenant = entry.kind->tenant->name;
  const std::string bytes = Record::SerialiseRetention(tenant, entry.expires, pins_.Of(entry.id));
  const uint64_t before = CostOfRetention(entry);
  entry.retention_size = static_cast<uint16_t>(bytes.size());
  Charge(tenant, before, CostOfRetention(entry));
  tiers_.Replace({entry.id, BlobKey::kRetention}, AsBytes(bytes));
}

Status CapacityManager::NoCapacity() const {
  return Error(Code::kExhausted, "the write does not fit in the ", capacity_, " bytes that ",
               lasts() ? "--disk" : "--memory", " leaves for entries",
               quotas_.accounts().size() > 1 ? ", beside the other tenants' quotas" : "");
}

void CapacityManager::Account() {
  const uint64_t after = catalog_.bytes() + pins_.memory_bytes();
  const uint64_t before = index_bytes_.exchange(after);
  if (after > before) tiers_.budget().Overdraw(after - before);
  if (after < before) tiers_.budget().Give(before - after);
  metrics_->entries.Set(static_cast<double>(catalog_.size()));
  metrics_->segments.Set(static_cast<double>(catalog_.segments()));
  metrics_->stored_bytes.Set(static_cast<double>(used()));
  metrics_->pinned_bytes.Set(static_cast<double>(pins_.held_bytes()));
}

}  // namespace kvtrie
