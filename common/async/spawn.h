// Starts work that runs beside its caller: tasks on a loop, and calls that block on a thread.
#pragma once

#include <future>

#include "common/async/signal.h"
#include "common/async/thread_pool.h"

namespace kvtrie {

// An exception ends only that task. `hold` is kept until the task and its arguments are destroyed.
void Spawn(EventLoop& loop, Task<> task, std::shared_ptr<void> hold = {});

// Tasks whose end an owner waits for. Any thread may call, and they may outlive it.
class TaskGroup {
 public:
  void Spawn(EventLoop& loop, Task<> task);

  // Counts as a task for as long as it is kept.
  [[nodiscard]] std::shared_ptr<void> Hold();

  // It blocks. False if some outlast the deadline.
  bool Wait(Deadline deadline = Deadline::max());

 private:
  struct State {
    Mutex mutex;
    std::condition_variable_any ended;
    size_t running KVTRIE_GUARDED_BY(mutex) = 0;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

// Makes a call that blocks on one of the pool's threads, or without a pool on a new one.
template <typename Work>
Task<std::invoke_result_t<Work>> Offload(Work work, ThreadPool* pool = nullptr) {
  if (EventLoop::Current() == nullptr) co_return work();
  std::packaged_task<std::invoke_result_t<Work>()> task(std::move(work));
  auto result = task.get_future();
  const auto done = std::make_shared<Signal>();
  std::function<void()> run = [&task, done] {
    task();
    done->Notify();
  };
  if (pool != nullptr) {
    pool->Enqueue(std::move(run), ThreadPool::Urgency::kUsual);
  } else {
    std::thread(std::move(run)).detach();
  }
  co_await done->Wait();
  co_return result.get();
}

}  // namespace kvtrie
