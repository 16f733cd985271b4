#include "services/storage/write_queues.h"

#include <spdlog/spdlog.h>

#include <utility>

#include "common/base/sleep.h"

namespace kvtrie {
namespace {

// The most that a crash loses, beyond what is still queued.
constexpr auto kFlushInterval = std::chrono::seconds(1);

}  // namespace

WriteQueues::WriteQueues(Tier& tier, Source source, MemoryBudget& budget, NodeMetrics& metrics)
    : tier_(&tier), source_(std::move(source)), budget_(&budget), metrics_(&metrics), queues_(tier.queues()) {
  for (Queue& queue : queues_) queue.writer = std::thread([this, &queue] { Drain(queue); });
  flusher_ = std::jthread([this](const std::stop_token& stop) { FlushEachSecond(stop); });
}

WriteQueues::~WriteQueues() {
  MutexLock lock(mutex_);
  stopping_ = true;
  lock.unlock();
  for (Queue& queue : queues_) queue.filled.notify_one();
  for (Queue& queue : queues_) queue.writer.join();
  flusher_ = {};
  const Status flushed = tier_->Flush();
  lock.lock();
  Note(flushed);
}

void WriteQueues::Write(BlobKey key) {
  const MutexLock lock(mutex_);
  Push({key});
}

void WriteQueues::Replace(BlobKey key, SharedBlob record) {
  const MutexLock lock(mutex_);
  QueuedRecord& queued = records_[key.entry];
  if (!queued.blob) queued.change = Push({key, Change::Kind::kReplace});
  queued.blob = std::move(record);
}

void WriteQueues::Erase(EntryId entry) {
  const MutexLock lock(mutex_);
  records_.erase(entry);
  ++erasing_;
  Push({{entry}, Change::Kind::kErase});
}

uint64_t WriteQueues::Push(Change change) {
  // So writers wait for a slow disk, even if their blobs are erased before their turn.
  budget_->Overdraw(sizeof(Change));
  if (waiting_++ == 0) moved_ = Clock::now();
  Queue& queue = queues_[tier_->QueueOf(change.key.entry)];
  queue.changes.push_back(change);
  if (queue.changes.size() == 1) queue.filled.notify_one();
  return ++queue.queued;
}

SharedBlob WriteQueues::TakeRecord(EntryId entry, uint64_t change) {
  const auto record = records_.find(entry);
  if (record == records_.end() || record->second.change != change) return nullptr;
  return std::move(records_.extract(record).mapped().blob);
}

void WriteQueues::Drain(Queue& queue) {
  const MutexLock lock(mutex_);
  while (true) {
    queue.filled.wait(mutex_, [&]() KVTRIE_REQUIRES(mutex_) { return stopping_ || !queue.changes.empty(); });
    if (queue.changes.empty()) return;
    const Change change = queue.changes.front();
    queue.changes.pop_front();
    const bool erases = change.kind == Change::Kind::kErase;
    SharedBlob blob = TakeRecord(change.key.entry, queue.applied + 1);
    Status status;
    bool wrote = false;
    {
      const MutexUnlock unlock(mutex_);
      if (change.kind == Change::Kind::kWrite) blob = source_.find(change.key);
      if (erases) status = tier_->Erase(change.key.entry);
      if (blob) status = tier_->Write(change.key, blob->bytes());
      wrote = blob && status.ok();
      if (wrote) Count(metrics_->disk_written_bytes, blob->bytes().size());
      if (blob && change.kind == Change::Kind::kWrite) source_.release(change.key, wrote);
      blob.reset();
      budget_->Give(sizeof(Change));
    }
    Note(status);
    writes_ += wrote ? 1 : 0;
    ++queue.applied;
    --waiting_;
    erasing_ -= erases ? 1 : 0;
    moved_ = Clock::now();
    if (syncing_ > 0) applied_.notify_all();
  }
}

void WriteQueues::FlushEachSecond(const std::stop_token& stop) {
  for (std::pair<uint64_t, uint64_t> before; !stop.stop_requested();) {
    SleepUntil(stop, After(kFlushInterval));
    const Status flushed = tier_->Flush();
    const MutexLock lock(mutex_);
    Note(flushed);
    const auto [writes, refusals] = std::exchange(before, {writes_, refusals_});
    if (writes_ > writes && refusals_ == refusals && std::exchange(failing_, false))
      spdlog::info("the disk tier takes writes again");
  }
}

Status WriteQueues::Sync(Deadline deadline) {
  MutexLock lock(mutex_);
  const bool just_refused = !Passed(refusal_counts_until_);
  const uint64_t refusals = refusals_;
  std::vector<uint64_t> last(queues_.size());
  std::ranges::transform(queues_, last.begin(), &Queue::queued);
  ++syncing_;
  const bool applied = applied_.wait_until(
      mutex_, deadline, [&] { return std::ranges::equal(queues_, last, std::greater_equal(), &Queue::applied); });
  --syncing_;
  if (!applied) return Error(Code::kDeadlineExceeded, "the disk tier is still writing");
  lock.unlock();
  const Status flushed = tier_->Flush();
  lock.lock();
  Note(flushed);
  refusal_counts_until_ = {};
  return just_refused || refusals_ != refusals ? refusal_ : Status();
}

Clock::duration WriteQueues::stalled_for() {
  const MutexLock lock(mutex_);
  return waiting_ == 0 ? Clock::duration() : Clock::now() - moved_;
}

// An erasure is much quicker than most writes, so there may be several for each. A disk that hangs holds nobody up.
bool WriteQueues::ErasuresPileUp() {
  const MutexLock lock(mutex_);
  return erasing_ > 16 + 8 * (waiting_ - erasing_) && Clock::now() - moved_ < kFlushInterval;
}

void WriteQueues::Note(const Status& status) {
  if (status.ok()) return;
  ++refusals_;
  refusal_ = status;
  refusal_counts_until_ = After(kFlushInterval);
  metrics_->disk_write_failures.Increment();
  if (!std::exchange(failing_, true))
    spdlog::error("the disk tier refuses writes, so new entries last only while in memory: {}", status.message());
}

}  // namespace kvtrie
