#include "common/async/thread_pool.h"

#include <algorithm>

namespace kvtrie {

ThreadPool::~ThreadPool() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::Enqueue(std::function<void()> task, Urgency urgency) {
  const MutexLock lock(mutex_);
  if (threads_.size() < std::min(unfinished_ + 1, max_threads_)) threads_.emplace_back([this] { Work(); });
  queue_.insert(urgency == Urgency::kUrgent ? queue_.begin() + urgent_++ : queue_.end(), std::move(task));
  ++unfinished_;
  wake_.notify_one();
}

void ThreadPool::Work() {
  MutexLock lock(mutex_);
  while (true) {
    wake_.wait(mutex_, [this]() KVTRIE_REQUIRES(mutex_) { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    std::function<void()> task = std::move(queue_.front());
    queue_.pop_front();
    if (urgent_ > 0) --urgent_;
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
    --unfinished_;
  }
}

}  // namespace kvtrie
