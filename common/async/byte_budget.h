#pragma once

#include <list>
#include <stop_token>

#include "common/async/signal.h"

namespace kvtrie {

// Bounds the bytes that tasks have in flight. They wait their turn, first come first served. Any thread may call.
class ByteBudget {
 public:
  // The bytes are taken until it is destroyed, which must be before the budget is.
  using Grant = std::shared_ptr<void>;

  explicit ByteBudget(uint64_t limit) : limit_(limit), free_(limit) {}

  // More than the limit counts as all of it. It fails with kExhausted at the deadline, or at a stop.
  Task<Result<Grant>> Take(uint64_t bytes, Deadline deadline, std::stop_token stop = std::stop_token());

 private:
  struct Waiter {
    uint64_t bytes = 0;
    bool granted = false;
    Signal signal;
  };

  // Each says whether the waiter has its bytes.
  bool Join(Waiter& waiter);
  bool Leave(Waiter& waiter);
  void Serve() KVTRIE_REQUIRES(mutex_);

  const uint64_t limit_;
  Mutex mutex_;
  uint64_t free_ KVTRIE_GUARDED_BY(mutex_);
  std::list<Waiter*> waiters_ KVTRIE_GUARDED_BY(mutex_);
};

}  // namespace kvtrie
