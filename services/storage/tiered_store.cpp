#include "services/storage/tiered_store.h"

#include <algorithm>
#include <optional>
#include <utility>

namespace kvtrie {
namespace {

// How soon a waiting allocation looks again for a blob that has been written meanwhile.
constexpr auto kEvictionPoll = std::chrono::milliseconds(1);

}  // namespace

TieredStore::TieredStore(uint64_t memory_bytes, std::unique_ptr<Tier> persistent, NodeMetrics& metrics)
    : metrics_(&metrics), budget_(memory_bytes, metrics.memory_bytes), persistent_(std::move(persistent)) {
  metrics.memory_capacity_bytes.Set(static_cast<double>(memory_bytes));
  if (!persistent_) return;
  const auto find = [this](BlobKey key) {
    const MutexLock lock(mutex_);
    return memory_.Find(key);
  };
  const auto release = [this](BlobKey key, bool written) {
    const MutexLock lock(mutex_);
    written&& key.is_record() ? memory_.Erase(key, key) : memory_.Release(key);
    ShowUnwritten();
  };
  queues_ = std::make_unique<WriteQueues>(*persistent_, WriteQueues::Source{find, release}, budget_, metrics);
}

TieredStore::~TieredStore() {
  const MutexLock lock(mutex_);
  AdmitAll();
}

Status TieredStore::CouldAllocate(uint64_t size, uint64_t index_bytes) const {
  const uint64_t room = budget_.limit() - std::min(index_bytes, budget_.limit());
  if (size + Blob::kOverheadBytes <= room) return {};
  return Error(Code::kExhausted, "a frame of ", size, " bytes is past the ", room, " that --memory leaves for frames");
}

bool TieredStore::MayQueue(uint64_t size, bool hand_off, uint64_t index_bytes) {
  if (!persistent_) return true;
  const uint64_t room = budget_.limit() - std::min(index_bytes, budget_.limit());
  const uint64_t most = room / 4 * (hand_off ? 3 : 2);
  const MutexLock lock(mutex_);
  if (memory_.held_bytes() == 0 || memory_.held_bytes() + size <= most) return true;
  while (!deferred_.empty() && deferred_bytes_ + size > most) Admit(deferred_.begin());
  return false;
}

Result<std::shared_ptr<Blob>> TieredStore::Allocate(uint64_t size, Deadline deadline, bool urgent) {
  KVTRIE_RETURN_IF_ERROR(CouldAllocate(size));
  std::optional<MemoryBudget::Priority> priority;
  for (Deadline timeout = Clock::now(); !budget_.Take(size + Blob::kOverheadBytes, timeout, urgent);) {
    if (urgent && !priority) priority.emplace(budget_);
    const MutexLock lock(mutex_);
    const bool evicted = memory_.EvictOne();
    if (!evicted && !deferred_.empty()) Admit(deferred_.begin());
    if (!evicted && Passed(deadline))
      return Error(Code::kExhausted, "the node's memory stayed full of frames in transit");
    timeout = evicted ? Clock::now() : After(kEvictionPoll);
  }
  return std::make_shared<Blob>(size, blob_memory_);
}

void TieredStore::Put(BlobKey key, SharedBlob blob) {
  const MutexLock lock(mutex_);
  const uint64_t size = MemoryOf(*blob);
  memory_.Hold(key, std::move(blob));
  if (!queues_) return;
  ShowUnwritten();
  const auto held = deferred_.find(key.entry);
  if (held == deferred_.end()) {
    queues_->Write(key);
    return;
  }
  held->second.blobs.push_back(key.index);
  held->second.bytes += size;
  deferred_bytes_ += size;
  // The rest of memory is for what is being read.
  while (deferred_bytes_ > budget_.limit() / 4) Admit(deferred_.begin());
}

void TieredStore::Erase(EntryId entry) {
  const MutexLock lock(mutex_);
  memory_.Erase({entry, 0}, {entry, BlobKey::kRecord});
  if (!queues_) return;
  ShowUnwritten();
  if (const auto held = deferred_.extract(entry)) {
    deferred_bytes_ -= held.mapped().bytes;
    Count(metrics_->unwritten_bytes, held.mapped().bytes - held.mapped().blobs.size() * Blob::kOverheadBytes);
  } else {
    queues_->Erase(entry);
  }
}

void TieredStore::Defer(EntryId entry, Clock::duration duration) {
  const MutexLock lock(mutex_);
  if (persistent_) deferrals_.emplace(deferred_[entry].due = After(duration), entry);
}

void TieredStore::Prolong(EntryId entry, Clock::duration duration) {
  const MutexLock lock(mutex_);
  if (const auto held = deferred_.find(entry); held != deferred_.end())
    deferrals_.emplace(held->second.due = After(duration), entry);
}

void TieredStore::Admit(EntryId entry) {
  const MutexLock lock(mutex_);
  if (const auto held = deferred_.find(entry); held != deferred_.end()) Admit(held);
}

void TieredStore::AdmitOverdue() {
  const MutexLock lock(mutex_);
  while (!deferrals_.empty() && Passed(deferrals_.begin()->first)) {
    const auto held = deferred_.find(deferrals_.extract(deferrals_.begin()).value().second);
    if (held != deferred_.end() && Passed(held->second.due)) Admit(held);
  }
}

void TieredStore::Admit(DeferredEntries::iterator entry) {
  auto& [id, held] = *entry;
  for (const uint32_t index : held.blobs) queues_->Write({id, index});
  if (auto& [key, record] = held.replaced; record) queues_->Replace(key, std::move(record));
  deferred_bytes_ -= held.bytes;
  deferred_.erase(entry);
}

void TieredStore::AdmitAll() {
  while (!deferred_.empty()) Admit(deferred_.begin());
}

SharedBlob TieredStore::Copy(ByteSpan bytes) {
  budget_.Overdraw(bytes.size() + Blob::kOverheadBytes);
  auto blob = std::make_shared<Blob>(bytes.size(), blob_memory_);
  std::ranges::copy(bytes, blob->bytes().begin());
  return blob;
}

void TieredStore::Replace(BlobKey key, ByteSpan bytes) {
  if (!persistent_) return;
  SharedBlob blob = Copy(bytes);
  const MutexLock lock(mutex_);
  if (const auto held = deferred_.find(key.entry); held != deferred_.end()) {
    held->second.replaced = {key, std::move(blob)};
  } else {
    queues_->Replace(key, std::move(blob));
  }
}

Status TieredStore::Sync(Deadline deadline) {
  if (!queues_) return {};
  MutexLock lock(mutex_);
  AdmitAll();
  lock.unlock();
  return queues_->Sync(deadline);
}

SharedBlob TieredStore::Find(BlobKey key) {
  const MutexLock lock(mutex_);
  SharedBlob blob = memory_.Find(key);
  if (blob) metrics_->memory_reads.Increment();
  return blob;
}

bool TieredStore::InMemory(BlobKey key) {
  const MutexLock lock(mutex_);
  return memory_.Find(key) != nullptr;
}

Result<SharedBlob> TieredStore::Get(BlobKey key, uint64_t size, Deadline deadline, Verify verify) {
  if (SharedBlob blob = Find(key)) return blob;
  if (!persistent_) return Error(Code::kNotFound, "the blob is gone");
  const Result<std::shared_ptr<Blob>> blob = Allocate(size, deadline);
  KVTRIE_RETURN_IF_ERROR(blob.status());
  KVTRIE_RETURN_IF_ERROR(persistent_->Read(key, (*blob)->bytes(), verify));
  metrics_->disk_reads.Increment();

  // If it was erased meanwhile, nothing will ask for it again, and it ages out like any other.
  const MutexLock lock(mutex_);
  memory_.Hold(key, *blob);
  memory_.Release(key);
  return SharedBlob(*blob);
}

Result<Bytes> TieredStore::GetRecord(EntryId entry, uint64_t size) {
  const BlobKey key = {entry, BlobKey::kRecord};
  {
    const MutexLock lock(mutex_);
    if (const SharedBlob blob = memory_.Find(key)) return Bytes(blob->bytes().begin(), blob->bytes().end());
  }
  if (!persistent_) return Error(Code::kNotFound, "the record is gone");
  Bytes record(size);
  KVTRIE_RETURN_IF_ERROR(persistent_->Read(key, record));
  return record;
}

void TieredStore::ShowUnwritten() { metrics_->write_queue_bytes.Set(static_cast<double>(memory_.held_bytes())); }

}  // namespace kvtrie
