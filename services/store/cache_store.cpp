#include "services/store/cache_store.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "services/eviction/lru.h"
#include "services/tiers/rocksdb_tier.h"

namespace kvtrie {
namespace {

// The catalog's memory for one entry: its links, and its places in the trie, the policy and the list of entries.
uint64_t IndexBytes(const Entry& entry) { return 896 + sizeof(uint64_t) * entry.blob_sizes.size(); }

}  // namespace

Result<std::unique_ptr<CacheStore>> CacheStore::Open(const NodeSettings& settings, NodeMetrics& metrics) {
  if (settings.memory_bytes < kMinMemoryBytes)
    return Invalid("--memory must be at least ", kMinMemoryBytes / kMiB, "MiB");
  // An eighth is left for messages in transit and for what the allocator keeps.
  const uint64_t memory_bytes = settings.memory_bytes - settings.memory_bytes / 8;
  if (settings.data_dir.empty()) return std::make_unique<CacheStore>(memory_bytes, nullptr, metrics);

  if (settings.disk_bytes < kMinDiskBytes) return Invalid("--disk must be at least ", kMinDiskBytes / kMiB, "MiB");
  const RocksDbLimits limits = {settings.disk_bytes, std::min(settings.memory_bytes / 8, 256 * kMiB)};
  Result<std::unique_ptr<Tier>> disk = OpenRocksDbTier(settings.data_dir, limits);
  KVTRIE_RETURN_IF_ERROR(disk.status());
  auto store = std::make_unique<CacheStore>(memory_bytes - limits.memory_bytes, *std::move(disk), metrics);
  KVTRIE_RETURN_IF_ERROR(store->Recover());
  return store;
}

CacheStore::CacheStore(uint64_t memory_bytes, std::unique_ptr<Tier> lasting, NodeMetrics& metrics)
    : metrics_(&metrics),
      tiers_(memory_bytes, std::move(lasting), metrics),
      capacity_(tiers_.lasting() != nullptr ? tiers_.lasting()->capacity() : memory_bytes),
      catalog_(std::make_unique<LruPolicy>()) {
  metrics.capacity_bytes.Set(static_cast<double>(capacity_));
}

std::vector<BlockMatch> CacheStore::Lookup(const Caller& caller, std::span<const BlockPath> paths) {
  const std::scoped_lock lock(mutex_);
  return catalog_.Match(caller.tenant, paths);
}

std::vector<PrefixTrie::Step> CacheStore::Resolve(const Caller& caller, std::span<const BlockPath> paths) {
  const std::scoped_lock lock(mutex_);
  return catalog_.Resolve(caller.tenant, paths);
}

std::optional<Entry> CacheStore::Find(const Caller& caller, EntryId id) {
  const std::scoped_lock lock(mutex_);
  const Entry* entry = catalog_.Find(caller.tenant, id);
  return entry == nullptr ? std::nullopt : std::optional(*entry);
}

std::optional<Entry> CacheStore::FindProfile(const Caller& caller, const Digest& hash) {
  const std::scoped_lock lock(mutex_);
  const Entry* entry = catalog_.FindProfile(caller.tenant, hash);
  return entry == nullptr ? std::nullopt : std::optional(*entry);
}

Result<SharedBlob> CacheStore::Read(const Caller& caller, const Entry& entry, uint32_t blob) {
  Result<SharedBlob> bytes = tiers_.Get({entry.id, blob}, entry.blob_sizes.at(blob), caller.deadline);
  if (!bytes.ok() && bytes.status().code() != Code::kExhausted) DropDamaged(caller, entry.id, bytes.status().message());
  return bytes;
}

void CacheStore::DropDamaged(const Caller& caller, EntryId id, std::string_view cause) {
  const std::scoped_lock lock(mutex_);
  if (catalog_.Find(caller.tenant, id) == nullptr) return;
  spdlog::warn("dropping entry {}: {}", id, cause);
  metrics_->integrity_failures.Increment();
  Drop(id);
}

Result<std::unique_ptr<CacheStore::Write>> CacheStore::BeginWrite(const Caller& caller,
                                                                  std::variant<SegmentKey, Digest> subject) {
  Record record = {.tenant = caller.tenant, .subject = std::move(subject)};
  const std::scoped_lock lock(mutex_);
  if (const Digest* profile = record.needed_profile()) {
    if (catalog_.FindProfile(caller.tenant, *profile) == nullptr) {
      return Error(Code::kNotFound, "the node does not have the segment's profile");
    }
    catalog_.PinProfile(caller.tenant, *profile);
  }
  return std::make_unique<Write>(*this, caller, next_id_++, std::move(record));
}

Status CacheStore::Recover() {
  const Result<std::map<BlobKey, uint64_t>> blobs = tiers_.lasting()->List();
  KVTRIE_RETURN_IF_ERROR(blobs.status());
  const std::scoped_lock lock(mutex_);
  size_t dropped = 0;
  // In order of id, so every segment comes after its parent and its profile.
  for (auto first = blobs->begin(); first != blobs->end();) {
    const EntryId id = first->first.entry;
    const auto last = blobs->upper_bound({id, BlobKey::kRecord});
    next_id_ = id + 1;
    if (!RecoverEntry(id, {first, last}).ok()) {
      ++dropped;
      std::for_each(first, last, [this](const auto& blob) { tiers_.Erase(blob.first); });
    }
    first = last;
  }
  KVTRIE_RETURN_IF_ERROR(MakeRoom(0, kNoEntry));  // The limits may have shrunk.
  spdlog::info("the data folder holds {} entries; {} unfinished or damaged ones were dropped", catalog_.size(),
               dropped);
  return {};
}

Status CacheStore::RecoverEntry(EntryId id, const std::map<BlobKey, uint64_t>& blobs) {
  const auto& [record_key, record_size] = *blobs.rbegin();
  if (record_key.index != BlobKey::kRecord) return Error(Code::kNotFound, "the write never finished");
  Bytes bytes(record_size);
  KVTRIE_RETURN_IF_ERROR(tiers_.lasting()->Read(record_key, bytes));
  const Result<Record> record = Record::Parse(bytes);
  KVTRIE_RETURN_IF_ERROR(record.status());
  if (!std::equal(record->blob_sizes.begin(), record->blob_sizes.end(), blobs.begin(), std::prev(blobs.end()),
                  [](uint64_t size, const auto& blob) { return size == blob.second; })) {
    return Damaged("a blob is missing");
  }
  const Entry entry = {id, record->blob_sizes, record_size};
  const Result<bool> listed = List(*record, entry);
  if (!listed.ok() || !*listed) return Error(Code::kNotFound, "the entry has no place in the trie");
  SetUsed(used_ + CostOf(entry));
  return {};
}

uint64_t CacheStore::CostOfBlob(uint64_t size) const {
  return size + (tiers_.lasting() != nullptr ? tiers_.lasting()->overhead_bytes() : Blob::kOverheadBytes);
}

// Where memory is the only tier, no record is kept, and the index competes with the blobs.
uint64_t CacheStore::CostOfListing(const Entry& entry) const {
  return tiers_.lasting() != nullptr ? CostOfBlob(entry.record_size) : IndexBytes(entry);
}

uint64_t CacheStore::CostOf(const Entry& entry) const {
  uint64_t cost = CostOfListing(entry);
  for (const uint64_t size : entry.blob_sizes) cost += CostOfBlob(size);
  return cost;
}

Status CacheStore::MakeRoom(uint64_t bytes, EntryId spared) {
  // The index may take half of memory, which leaves the rest for blobs on their way to and from the disk.
  const uint64_t index_limit = tiers_.budget().limit() / (tiers_.lasting() != nullptr ? 2 : 1);
  while (used_ + bytes > capacity_ || index_bytes_ > index_limit) {
    const EntryId victim = catalog_.Victim();
    if (victim == kNoEntry || victim == spared) return NoRoom();
    Drop(victim);
    metrics_->evictions.Increment();
  }
  SetUsed(used_ + bytes);
  return {};
}

Status CacheStore::NoRoom() const {
  return Error(Code::kExhausted, "the write does not fit in the ", capacity_, " bytes that ",
               tiers_.lasting() != nullptr ? "--disk" : "--memory", " leaves for entries");
}

Result<bool> CacheStore::List(const Record& record, const Entry& entry) {
  const auto* key = std::get_if<SegmentKey>(&record.subject);
  Result<bool> added = key != nullptr ? catalog_.AddSegment(record.tenant, *key, entry)
                                      : catalog_.AddProfile(record.tenant, std::get<Digest>(record.subject), entry);
  if (added.ok() && *added) {
    index_bytes_ += IndexBytes(entry);
    tiers_.budget().Overdraw(IndexBytes(entry));
    metrics_->entries.Increment();
  }
  return added;
}

void CacheStore::Drop(EntryId id) {
  for (const Entry& entry : catalog_.Remove(id)) {
    // The record first, so that a crash in between leaves blobs that nothing names.
    tiers_.Erase({entry.id, BlobKey::kRecord});
    for (uint32_t index = 0; index < entry.blob_sizes.size(); ++index) tiers_.Erase({entry.id, index});
    SetUsed(used_ - CostOf(entry));
    index_bytes_ -= IndexBytes(entry);
    tiers_.budget().Give(IndexBytes(entry));
    metrics_->entries.Decrement();
  }
}

void CacheStore::SetUsed(uint64_t used) {
  used_ = used;
  metrics_->stored_bytes.Set(static_cast<double>(used));
}

}  // namespace kvtrie
