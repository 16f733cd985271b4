#include "services/tiers/tiered_store.h"

#include <spdlog/spdlog.h>

namespace kvtrie {
namespace {

// The most that a crash loses, beyond what is still queued.
constexpr auto kFlushInterval = std::chrono::seconds(1);

// How soon a waiting allocation looks again for a blob that has been written meanwhile.
constexpr auto kEvictionPoll = std::chrono::milliseconds(1);

}  // namespace

TieredStore::TieredStore(uint64_t memory_bytes, std::unique_ptr<Tier> lasting, NodeMetrics& metrics)
    : metrics_(&metrics), budget_(memory_bytes, metrics.memory_bytes), lasting_(std::move(lasting)) {
  if (lasting_) writer_ = std::thread([this] { WriteBehind(); });
}

TieredStore::~TieredStore() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  if (writer_.joinable()) writer_.join();
}

Status TieredStore::CouldAllocate(uint64_t size) const {
  if (size + Blob::kOverheadBytes <= budget_.limit()) return {};
  return Error(Code::kExhausted, "a frame of ", size, " bytes is past the ", budget_.limit(),
               " that --memory leaves for frames");
}

Result<std::shared_ptr<Blob>> TieredStore::Allocate(uint64_t size, Deadline deadline) {
  KVTRIE_RETURN_IF_ERROR(CouldAllocate(size));
  for (Deadline patience = Clock::now(); !budget_.Take(size + Blob::kOverheadBytes, patience);) {
    const std::scoped_lock lock(mutex_);
    const bool evicted = memory_.EvictOne();
    if (!evicted && Passed(deadline))
      return Error(Code::kExhausted, "the node's memory stayed full of frames in transit");
    patience = evicted ? Clock::now() : After(kEvictionPoll);
  }
  return std::make_shared<Blob>(size, budget_);
}

void TieredStore::Put(BlobKey key, SharedBlob blob) {
  const std::scoped_lock lock(mutex_);
  memory_.Hold(key, std::move(blob));
  Queue({key, false});
}

void TieredStore::Erase(BlobKey key) {
  const std::scoped_lock lock(mutex_);
  memory_.Erase(key);
  Queue({key, true});
}

Result<SharedBlob> TieredStore::Get(BlobKey key, uint64_t size, Deadline deadline) {
  {
    const std::scoped_lock lock(mutex_);
    if (SharedBlob blob = memory_.Find(key)) return blob;
  }
  if (!lasting_) return Error(Code::kNotFound, "the blob is gone");
  const Result<std::shared_ptr<Blob>> blob = Allocate(size, deadline);
  KVTRIE_RETURN_IF_ERROR(blob.status());
  KVTRIE_RETURN_IF_ERROR(lasting_->Read(key, (*blob)->bytes()));

  // If it was erased meanwhile, nothing will ask for it again, and it ages out like any other.
  const std::scoped_lock lock(mutex_);
  memory_.Hold(key, *blob);
  memory_.Release(key);
  return SharedBlob(*blob);
}

void TieredStore::Queue(Change change) {
  if (!lasting_) return;
  changes_.push_back(change);
  changed_.notify_one();
}

void TieredStore::WriteBehind() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stopping_ || !changes_.empty(); });
    if (changes_.empty()) return;
    const Deadline flush_at = After(kFlushInterval);
    while (!Passed(flush_at)) {
      changed_.wait_until(lock, flush_at, [this] { return stopping_ || !changes_.empty(); });
      if (changes_.empty()) break;
      const Change change = changes_.front();
      changes_.pop_front();
      Apply(change, lock);
    }
    lock.unlock();
    Report(lasting_->Flush());
    lock.lock();
  }
}

void TieredStore::Apply(Change change, std::unique_lock<std::mutex>& lock) {
  const SharedBlob blob = change.erase ? nullptr : memory_.Find(change.key);
  if (!change.erase && !blob) return;  // Erased before its turn came.
  lock.unlock();
  Report(change.erase ? lasting_->Erase(change.key) : lasting_->Write(change.key, blob->bytes()));
  lock.lock();
  // Even after a failure: a full disk must cost hits, not block every write.
  if (!change.erase) memory_.Release(change.key);
}

void TieredStore::Report(const Status& status) {
  if (!status.ok()) {
    metrics_->disk_write_failures.Increment();
    if (!failing_)
      spdlog::error("the disk tier refuses writes, so new entries last only while in memory: {}", status.message());
  }
  failing_ = !status.ok();
}

}  // namespace kvtrie
