#include "services/storage/tiered_store.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <optional>
#include <utility>

namespace kvtrie {
namespace {

// The most that a crash loses, beyond what is still queued.
constexpr auto kFlushInterval = std::chrono::seconds(1);

// An idle folder may still shrink.
constexpr auto kMeasureInterval = std::chrono::seconds(10);

// How soon a waiting allocation looks again for a blob that has been written meanwhile.
constexpr auto kEvictionPoll = std::chrono::milliseconds(1);

}  // namespace

TieredStore::TieredStore(uint64_t memory_bytes, std::unique_ptr<Tier> persistent, NodeMetrics& metrics)
    : metrics_(&metrics), budget_(memory_bytes, metrics.memory_bytes), persistent_(std::move(persistent)) {
  metrics.memory_capacity_bytes.Set(static_cast<double>(memory_bytes));
  if (!persistent_) return;
  metrics.disk_bytes.Set(static_cast<double>(persistent_->MeasureBytes()));
  writer_ = std::thread([this] { WriteBehind(); });
}

TieredStore::~TieredStore() {
  {
    const MutexLock lock(mutex_);
    AdmitAll();
    stopping_ = true;
  }
  changed_.notify_one();
  if (writer_.joinable()) writer_.join();
}

Status TieredStore::CouldAllocate(uint64_t size, uint64_t index_bytes) const {
  const uint64_t room = budget_.limit() - std::min(index_bytes, budget_.limit());
  if (size + Blob::kOverheadBytes <= room) return {};
  return Error(Code::kExhausted, "a frame of ", size, " bytes is past the ", room, " that --memory leaves for frames");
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
  const uint64_t size = blob->bytes().size();
  memory_.Hold(key, std::move(blob));
  const auto held = deferred_.find(key.entry);
  if (held == deferred_.end()) {
    Queue({key, false});
    return;
  }
  held->second.blobs[key.index] = size;
  deferred_bytes_ += size;
  // The rest of memory is for what is being read.
  while (deferred_bytes_ > budget_.limit() / 4) Admit(deferred_.begin());
}

void TieredStore::Erase(BlobKey key) {
  const MutexLock lock(mutex_);
  memory_.Erase(key);
  records_.erase(key);
  const auto held = deferred_.find(key.entry);
  if (held == deferred_.end()) {
    Queue({key, true});
  } else if (key.index == BlobKey::kRecord) {
    held->second.record.reset();
  } else if (const auto blob = held->second.blobs.extract(key.index)) {
    deferred_bytes_ -= blob.mapped();
    Count(metrics_->unwritten_bytes, blob.mapped());
    if (held->second.blobs.empty()) deferred_.erase(held);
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
  for (const auto& [index, size] : held.blobs) {
    Queue({{id, index}, false});
    deferred_bytes_ -= size;
  }
  if (held.record) QueueRecord({id, BlobKey::kRecord}, std::move(held.record), /*last=*/false);
  deferred_.erase(entry);
}

void TieredStore::AdmitAll() {
  while (!deferred_.empty()) Admit(deferred_.begin());
}

void TieredStore::PutRecord(BlobKey key, ByteSpan bytes, bool last) {
  if (!persistent_) return;
  budget_.Overdraw(bytes.size() + Blob::kOverheadBytes);
  auto blob = std::make_shared<Blob>(bytes.size(), blob_memory_);
  std::ranges::copy(bytes, blob->bytes().begin());
  const MutexLock lock(mutex_);
  if (const auto held = deferred_.find(key.entry); held != deferred_.end()) {
    held->second.record = std::move(blob);
  } else {
    QueueRecord(key, std::move(blob), last);
  }
}

void TieredStore::QueueRecord(BlobKey key, SharedBlob blob, bool last) {
  QueuedRecord& record = records_[key];
  if (!record.blob || last) {
    Queue({key, false});
    record.change = queued_;
  }
  record.blob = std::move(blob);
}

Status TieredStore::Sync(Deadline deadline) {
  const MutexLock lock(mutex_);
  AdmitAll();
  const uint64_t last = queued_;
  if (last == 0) return {};
  const uint64_t first = std::min(flushed_ + 1, last);
  wanted_ = last;
  changed_.notify_one();
  if (!synced_.wait_until(mutex_, deadline, [&]() KVTRIE_REQUIRES(mutex_) { return flushed_ >= last; })) {
    return Error(Code::kDeadlineExceeded, "the disk tier is still writing");
  }
  return doubted_ >= first ? refusal_ : Status();
}

SharedBlob TieredStore::Find(BlobKey key) {
  const MutexLock lock(mutex_);
  SharedBlob blob = memory_.Find(key);
  if (blob) metrics_->memory_reads.Increment();
  return blob;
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

void TieredStore::Queue(Change change) {
  if (!persistent_) return;
  // So writers wait for a slow disk, even if their blobs are erased before their turn.
  budget_.Overdraw(sizeof(Change));
  changes_.push_back(change);
  ++queued_;
  changed_.notify_one();
}

void TieredStore::WriteBehind() {
  const MutexLock lock(mutex_);
  while (!stopping_ || !changes_.empty()) {
    changed_.wait_for(mutex_, kMeasureInterval,
                      [this]() KVTRIE_REQUIRES(mutex_) { return stopping_ || !changes_.empty(); });
    // A tier mends itself as it flushes.
    if (!changes_.empty() || (failing_ && !stopping_)) {
      if (Status status = WriteUntilFlushed(); !status.ok()) {
        doubted_ = applied_;
        refusal_ = std::move(status);
      } else if (std::exchange(failing_, false)) {
        spdlog::info("the disk tier takes writes again");
      }
      flushed_ = applied_;
      synced_.notify_all();
    }
    const MutexUnlock unlock(mutex_);
    metrics_->disk_bytes.Set(static_cast<double>(persistent_->MeasureBytes()));
  }
}

Status TieredStore::WriteUntilFlushed() {
  Status outcome;
  for (const Deadline flush_at = After(kFlushInterval); !Passed(flush_at);) {
    changed_.wait_until(mutex_, flush_at,
                        [this]() KVTRIE_REQUIRES(mutex_) { return stopping_ || SyncIsDue() || !changes_.empty(); });
    if (changes_.empty() || SyncIsDue()) break;
    if (Status status = ApplyNext(); !status.ok()) outcome = std::move(status);
  }
  const MutexUnlock unlock(mutex_);
  const Status flushed = persistent_->Flush();
  Report(flushed);
  return outcome.ok() ? flushed : outcome;
}

Status TieredStore::ApplyNext() {
  const Change change = changes_.front();
  changes_.pop_front();
  budget_.Give(sizeof(Change));
  ++applied_;
  SharedBlob blob;
  if (const auto record = records_.find(change.key); record != records_.end() && record->second.change == applied_) {
    blob = std::move(records_.extract(record).mapped().blob);
  } else if (!change.erase) {
    blob = memory_.Find(change.key);
    if (!blob) return {};  // Erased before its turn came.
  }
  Status status;
  {
    const MutexUnlock unlock(mutex_);
    status = change.erase ? persistent_->Erase(change.key) : persistent_->Write(change.key, blob->bytes());
    Report(status);
  }
  // Even after a failure: a full disk must cost hits, not block every write.
  if (!change.erase) memory_.Release(change.key);
  return status;
}

void TieredStore::Report(const Status& status) {
  if (status.ok()) return;
  metrics_->disk_write_failures.Increment();
  if (!std::exchange(failing_, true)) {
    spdlog::error("the disk tier refuses writes, so new entries last only while in memory: {}", status.message());
  }
}

}  // namespace kvtrie
