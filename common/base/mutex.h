// A mutex whose use Clang checks. scripts/lint fails where a guarded field is touched without its lock.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#ifdef __clang__
#define KVTRIE_LOCKING(attribute) __attribute__((attribute))
#else
#define KVTRIE_LOCKING(attribute)
#endif

#define KVTRIE_GUARDED_BY(mutex) KVTRIE_LOCKING(guarded_by(mutex))
#define KVTRIE_REQUIRES(mutex) KVTRIE_LOCKING(requires_capability(mutex))

namespace kvtrie {

class KVTRIE_LOCKING(capability("mutex")) Mutex {
 public:
  void lock() KVTRIE_LOCKING(acquire_capability()) {
    if (mutex_.try_lock()) return;
    ++arrived_;
    mutex_.lock();
    ++served_;
  }
  void unlock() KVTRIE_LOCKING(release_capability()) { mutex_.unlock(); }

  // Between the steps of long work: lets in those that wait. A thread that merely locked again would come before them.
  void GiveWay() KVTRIE_REQUIRES(this) {
    const uint32_t waiting = arrived_;
    if (waiting == served_) return;
    unlock();
    while (static_cast<int32_t>(waiting - served_) > 0) std::this_thread::yield();
    lock();
  }

 private:
  std::mutex mutex_;
  std::atomic<uint32_t> arrived_ = 0;
  std::atomic<uint32_t> served_ = 0;
};

// It must not live across a co_await, after which the thread may be another. To wait, give the mutex itself to a
// std::condition_variable_any.
class KVTRIE_LOCKING(scoped_lockable) MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) KVTRIE_LOCKING(acquire_capability(mutex)) : lock_(mutex) {}
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() KVTRIE_LOCKING(release_capability()) = default;

  void lock() KVTRIE_LOCKING(acquire_capability()) { lock_.lock(); }
  void unlock() KVTRIE_LOCKING(release_capability()) { lock_.unlock(); }

 private:
  std::unique_lock<Mutex> lock_;
};

// Lets go of a mutex for as long as it lives.
class KVTRIE_LOCKING(scoped_lockable) MutexUnlock {
 public:
  explicit MutexUnlock(Mutex& mutex) KVTRIE_LOCKING(release_capability(mutex)) : mutex_(&mutex) { mutex.unlock(); }
  MutexUnlock(const MutexUnlock&) = delete;
  MutexUnlock& operator=(const MutexUnlock&) = delete;
  ~MutexUnlock() KVTRIE_LOCKING(release_capability()) { mutex_->lock(); }

 private:
  Mutex* mutex_;
};

}  // namespace kvtrie
