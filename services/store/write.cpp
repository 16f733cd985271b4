// CacheStore::Write: an entry from its first blob to its commit.
#include <algorithm>

#include "services/store/cache_store.h"

namespace kvtrie {

CacheStore::Write::Write(CacheStore& store, Caller caller, EntryId id, Record record)
    : store_(&store), caller_(std::move(caller)), id_(id), record_(std::move(record)) {}

CacheStore::Write::~Write() {
  const std::scoped_lock lock(store_->mutex_);
  if (const Digest* profile = record_.needed_profile()) store_->catalog_.UnpinProfile(caller_.tenant, *profile);
  if (committed_) return;
  for (uint32_t index = 0; index < record_.blob_sizes.size(); ++index) store_->tiers_.Erase({id_, index});
  store_->SetUsed(store_->used_ - reserved_);
  store_->metrics_->abandoned_writes.Increment();
}

Status CacheStore::Write::CouldHold(uint64_t bytes) const {
  return reserved_ + bytes > store_->capacity_ ? store_->NoRoom() : Status();
}

Result<std::shared_ptr<Blob>> CacheStore::Write::Reserve(uint64_t size) {
  KVTRIE_RETURN_IF_ERROR(store_->tiers_.CouldAllocate(size));
  {
    const std::scoped_lock lock(store_->mutex_);
    KVTRIE_RETURN_IF_ERROR(TakeRoom(store_->CostOfBlob(size)));
  }
  return store_->tiers_.Allocate(size, caller_.deadline);
}

void CacheStore::Write::Append(SharedBlob blob) {
  const auto index = static_cast<uint32_t>(record_.blob_sizes.size());
  record_.blob_sizes.push_back(blob->bytes().size());
  store_->tiers_.Put({id_, index}, std::move(blob));
}

Result<bool> CacheStore::Write::Commit(std::vector<Part> parts) {
  record_.parts = std::move(parts);
  std::shared_ptr<Blob> stored_record;
  if (store_->tiers_.lasting() != nullptr) {
    const std::string bytes = record_.Serialise();
    Result<std::shared_ptr<Blob>> blob = store_->tiers_.Allocate(bytes.size(), caller_.deadline);
    KVTRIE_RETURN_IF_ERROR(blob.status());
    stored_record = *std::move(blob);
    std::ranges::copy(AsBytes(bytes), stored_record->bytes().begin());
  }
  const Entry entry = {id_, record_.blob_sizes, stored_record ? stored_record->bytes().size() : 0};

  const std::scoped_lock lock(store_->mutex_);
  KVTRIE_RETURN_IF_ERROR(TakeRoom(store_->CostOfListing(entry)));
  Result<bool> listed = store_->List(record_, entry);
  committed_ = listed.ok() && *listed;
  if (committed_ && stored_record) store_->tiers_.Put({id_, BlobKey::kRecord}, std::move(stored_record));
  return listed;
}

// A prompt larger than the node keeps its head: a segment never evicts the one before it.
Status CacheStore::Write::TakeRoom(uint64_t bytes) {
  KVTRIE_RETURN_IF_ERROR(CouldHold(bytes));
  const auto* key = std::get_if<SegmentKey>(&record_.subject);
  KVTRIE_RETURN_IF_ERROR(
      store_->MakeRoom(bytes, key == nullptr ? kNoEntry : store_->catalog_.ParentOf(caller_.tenant, *key)));
  reserved_ += bytes;
  return {};
}

}  // namespace kvtrie
