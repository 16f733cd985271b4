#pragma once

#include <atomic>
#include <deque>
#include <future>

#include "common/async/signal.h"
#include "common/async/thread_pool.h"
#include "common/base/deadline.h"
#include "common/base/limits.h"

namespace kvtrie {

// The codec tasks that one call has in flight, oldest first. It bounds the call's memory however long the prompt is.
// Destroying it drops those that have not begun and waits for the rest, so that none touches the caller's KV after the
// call has returned.
template <typename T>
class TaskWindow {
 public:
  static constexpr uint64_t kMaxBytes = 64 * kMiB;

  // A task must end at once past the deadline. One that is still queued then runs on the caller's thread.
  TaskWindow(ThreadPool& pool, ThreadPool::Urgency urgency, Deadline deadline)
      : pool_(&pool), urgency_(urgency), deadline_(deadline) {}
  TaskWindow(const TaskWindow&) = delete;
  TaskWindow& operator=(const TaskWindow&) = delete;

  ~TaskWindow() {
    for (const Slot& slot : slots_) {
      if (!slot.work->Claim()) slot.result.wait();
    }
  }

  [[nodiscard]] bool empty() const { return slots_.empty(); }
  [[nodiscard]] bool full() const {
    return slots_.size() >= kTasksPerThread * pool_->max_threads() || bytes_ >= kMaxBytes;
  }

  [[nodiscard]] bool oldest_is_done() const {
    return !empty() && slots_.front().result.wait_for(Clock::duration()) == std::future_status::ready;
  }

  // `bytes` is the most that the task holds until it is popped.
  template <typename Call>
  void Push(uint64_t bytes, Call task) {
    const auto work = std::make_shared<Work>(std::packaged_task<T()>(std::move(task)));
    slots_.push_back({work, work->task.get_future(), bytes});
    bytes_ += bytes;
    pool_->Enqueue(
        [work, ended = ended_] {
          work->RunUnlessClaimed();
          ended->Notify();
        },
        urgency_);
  }

  // Waits for the oldest task.
  Task<T> Pop() {
    while (!oldest_is_done()) {
      const bool late = Passed(deadline_);
      if (late) slots_.front().work->RunUnlessClaimed();
      if (!oldest_is_done()) co_await ended_->Wait(late ? Deadline::max() : deadline_);
    }
    Slot slot = std::move(slots_.front());
    slots_.pop_front();
    bytes_ -= slot.bytes;
    co_return slot.result.get();
  }

  // What destroying it does, without holding up the event loop.
  Task<> Cancel() {
    std::erase_if(slots_, [](const Slot& slot) { return slot.work->Claim(); });
    while (!empty()) co_await Pop();
  }

 private:
  static constexpr size_t kTasksPerThread = 3;

  struct Work {
    explicit Work(std::packaged_task<T()> packaged) : task(std::move(packaged)) {}

    bool Claim() { return !claimed.exchange(true); }
    void RunUnlessClaimed() {
      if (Claim()) task();
    }

    std::packaged_task<T()> task;
    std::atomic<bool> claimed = false;
  };

  struct Slot {
    std::shared_ptr<Work> work;
    std::future<T> result;
    uint64_t bytes = 0;
  };

  ThreadPool* pool_;
  ThreadPool::Urgency urgency_;
  Deadline deadline_;
  const std::shared_ptr<Signal> ended_ = std::make_shared<Signal>();
  std::deque<Slot> slots_;
  uint64_t bytes_ = 0;
};

}  // namespace kvtrie
