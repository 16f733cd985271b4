#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <thread>
#include <vector>
#include "common/base/mutex.h"

namespace kvtrie {

// Runs tasks in order of urgency and arrival, on threads that it starts as they are needed. Any thread may call.
class ThreadPool {
 public:
  enum class Urgency : uint8_t { kUsual, kUrgent };

  explicit ThreadPool(size_t max_threads) : max_threads_(max_threads) {}
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  // Finishes every task first.
  ~ThreadPool();

  [[nodiscard]] size_t max_threads() const { return max_threads_; }

  // The task must not throw.
  void Enqueue(std::function<void()> task, Urgency urgency);

  template <typename Task>
  auto Submit(Task task) {
    const auto shared = std::make_shared<std::packaged_task<std::invoke_result_t<Task>()>>(std::move(task));
    auto future = shared->get_future();
    Enqueue([shared] { (*shared)(); }, Urgency::kUsual);
    return future;
  }

 private:
  void Work();

  const size_t max_threads_;
  Mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<std::function<void()>> queue_ KVTRIE_GUARDED_BY(mutex_);
  ptrdiff_t urgent_ KVTRIE_GUARDED_BY(mutex_) = 0;  // At the head of the queue.
  std::vector<std::thread> threads_ KVTRIE_GUARDED_BY(mutex_);
  size_t unfinished_ KVTRIE_GUARDED_BY(mutex_) = 0;
  bool stopping_ KVTRIE_GUARDED_BY(mutex_) = false;
};

}  // namespace kvtrie
