#include "services/shard/index_loader.h"

#include <spdlog/spdlog.h>

namespace kvtrie {
namespace {

constexpr size_t kMostAnswersKept = 256;

Result<Record> WholeRecordOf(const ListedEntry& entry, const std::shared_ptr<const ModelLabel>& likely) {
  if (entry.record.empty()) return Error(Code::kNotFound, "the write never finished, or its record is lost");
  Result<Record> record = Record::Parse(entry.record, likely);
  KVTRIE_RETURN_IF_ERROR(record.status());
  const auto is_there = [&entry](const StoredBlob& blob) {
    const auto found = entry.sizes.find(blob.index);
    return found != entry.sizes.end() && found->second == blob.size;
  };
  const auto blobs = std::distance(entry.sizes.begin(), entry.sizes.lower_bound(BlobKey::kRetention));
  if (blobs != std::ssize(record->blobs) || !std::ranges::all_of(record->blobs, is_there))
    return Damaged("a blob is missing");
  record->ApplyRetention(entry.retention);
  return record;
}

}  // namespace

std::vector<IndexLoader::Parsed> IndexLoader::Parse(const ListedEntries& entries) {
  std::vector<Parsed> parsed;
  parsed.reserve(entries.size());
  std::shared_ptr<const ModelLabel> label;
  for (const auto& [id, entry] : entries) {
    if (id == kNodeRecord.entry) continue;
    parsed.push_back({id, WholeRecordOf(entry, label), entry.record.size(), entry.retention.size()});
    if (parsed.back().record.ok()) label = parsed.back().record->label;
  }
  return parsed;
}

IndexLoader::IndexLoader(CapacityManager& capacity_manager, Tombstones& tombstones, EntryId end)
    : capacity_manager_(&capacity_manager), tombstones_(&tombstones), end_(end) {}

void IndexLoader::SetRestAside() {
  const uint64_t unlisted = capacity_manager_->tiers().persistent()->unlisted_bytes();
  capacity_manager_->SetUnloaded(unlisted - std::min(unlisted, early_bytes_));
}

void IndexLoader::LoadInTurn(const Parsed& entry) {
  if (entry.id >= end_) return;
  next_ = entry.id + 1;
  if (early_.erase(entry.id) > 0) {
    early_bytes_ -= entry.record.ok() ? entry.record->bytes() : 0;
    return;
  }
  const Status status = Load(entry);
  if (status.ok()) return;
  ++causes_[status.message()];
  if (entry.record.ok() && entry.id < DroppedBelow(*entry.record)) ++dropped_[DroppedBelow(*entry.record)];
  capacity_manager_->tiers().Erase(entry.id);
}

void IndexLoader::LoadEarly(const Parsed& entry) {
  if (entry.id < next_ || entry.id >= end_ || early_.contains(entry.id) || !Load(entry).ok()) return;
  early_.insert(entry.id);
  early_bytes_ += entry.record->bytes();
}

Status IndexLoader::Load(const Parsed& entry) {
  KVTRIE_RETURN_IF_ERROR(entry.record.status());
  const Record& record = *entry.record;
  if (entry.id < DroppedBelow(record)) return Error(Code::kNotFound, "its model, its tenant or its salt was dropped");
  KVTRIE_RETURN_IF_ERROR(capacity_manager_->Load(entry.id, record, entry.record_size, entry.retention_size));
  if (const Digest* const hash = std::get_if<Digest>(&record.subject)) {
    Tenant& owner = capacity_manager_->catalog().TenantNamed(record.tenant);
    profiles_.emplace_back(&owner, *hash);
    Catalog::RetainProfile(owner, *hash);
  }
  return {};
}

// A drop may have come since the start, or been cut short by a stop, and a rebuilt tier may list erased entries again.
EntryId IndexLoader::DroppedBelow(const Record& record) {
  if (drops_ != tombstones_->fingerprint() || dropped_below_.size() > kMostAnswersKept) dropped_below_.clear();
  drops_ = tombstones_->fingerprint();
  if (drops_ == 0) return kNoEntry;
  const auto [below, is_new] = dropped_below_.try_emplace(record.ownership().key());
  if (is_new) below->second = tombstones_->DroppedBelow(record.ownership());
  return below->second;
}

void IndexLoader::Finish() {
  for (const auto& [owner, hash] : profiles_) Catalog::ReleaseProfile(*owner, hash);
  capacity_manager_->SetUnloaded(0);
  for (const auto& [first_later, count] : dropped_) tombstones_->NoteRemovedBelow(first_later, count);
  for (const auto& [cause, count] : causes_) spdlog::warn("dropping {} entries: {}", count, cause);
}

}  // namespace kvtrie
