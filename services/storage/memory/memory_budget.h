#pragma once

#include <prometheus/gauge.h>

#include <condition_variable>
#include <cstdint>

#include "common/base/deadline.h"
#include "common/base/mutex.h"

namespace kvtrie {

// Counts the memory that a node has handed out. Any thread may call.
class MemoryBudget {
 public:
  // While one lives, only urgent callers take memory.
  class Priority {
   public:
    explicit Priority(MemoryBudget& budget) : budget_(&budget) { budget_->CountUrgent(1); }
    Priority(const Priority&) = delete;
    Priority& operator=(const Priority&) = delete;
    ~Priority() { budget_->CountUrgent(-1); }

   private:
    MemoryBudget* budget_;
  };

  MemoryBudget(uint64_t limit, prometheus::Gauge& gauge) : limit_(limit), gauge_(&gauge) {}

  [[nodiscard]] uint64_t limit() const { return limit_; }

  [[nodiscard]] uint64_t used() {
    const MutexLock lock(mutex_);
    return used_;
  }

  // Takes the bytes once they fit. False if they do not by the deadline.
  [[nodiscard]] bool Take(uint64_t bytes, Deadline deadline, bool urgent = false) {
    const MutexLock lock(mutex_);
    while (used_ + bytes > limit_ || (urgent_ > 0 && !urgent)) {
      if (Passed(deadline)) return false;
      freed_.wait_until(mutex_, deadline);
    }
    Set(used_ + bytes);
    return true;
  }

  // Takes the bytes even past the limit, so that the next Take has to make up for them.
  void Overdraw(uint64_t bytes) {
    const MutexLock lock(mutex_);
    Set(used_ + bytes);
  }

  void Give(uint64_t bytes) {
    const MutexLock lock(mutex_);
    Set(used_ - bytes);
    freed_.notify_all();
  }

 private:
  void CountUrgent(int change) {
    const MutexLock lock(mutex_);
    urgent_ += change;
    freed_.notify_all();
  }

  void Set(uint64_t used) KVTRIE_REQUIRES(mutex_) {
    used_ = used;
    gauge_->Set(static_cast<double>(used));
  }

  const uint64_t limit_;
  prometheus::Gauge* gauge_;
  Mutex mutex_;
  std::condition_variable_any freed_;
  uint64_t used_ KVTRIE_GUARDED_BY(mutex_) = 0;
  int urgent_ KVTRIE_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvtrie
