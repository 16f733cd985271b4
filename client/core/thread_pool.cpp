#include "client/core/thread_pool.h"

#include <algorithm>

namespace kvtrie {

ThreadPool::~ThreadPool() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

bool ThreadPool::saturated() {
  const std::scoped_lock lock(mutex_);
  return unfinished_ >= max_threads_;
}

void ThreadPool::Enqueue(std::function<void()> task, Urgency urgency) {
  const std::scoped_lock lock(mutex_);
  if (threads_.size() < std::min(unfinished_ + 1, max_threads_)) threads_.emplace_back([this] { Work(); });
  queue_.insert(urgency == Urgency::kUrgent ? queue_.begin() + urgent_++ : queue_.end(), std::move(task));
  ++unfinished_;
  wake_.notify_one();
}

void ThreadPool::Work() {
  std::unique_lock lock(mutex_);
  while (true) {
    wake_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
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
