#pragma once

#include <condition_variable>
#include <memory>

#include "common/async/event_loop.h"
#include "common/async/task.h"

namespace kvtrie {

// Tells one task that something has changed. A notice is kept until a wait takes it. Any thread may notify.
class Signal {
 public:
  struct Awaiter : std::suspend_always {
    Signal* signal = nullptr;
    Deadline deadline;

    [[nodiscard]] bool await_suspend(std::coroutine_handle<> task) const { return signal->Suspend(task, deadline); }
    bool await_resume() const { return signal->TakeNotice(); }
  };

  void Notify();

  // Gives false if the deadline came first. The task goes on where it waited.
  Awaiter Wait(Deadline deadline = Deadline::max()) { return {{}, this, deadline}; }

 private:
  bool Suspend(std::coroutine_handle<> task, Deadline deadline);
  bool TakeNotice();

  std::optional<EventLoop::Timer> timer_;  // The waiter's own.

  Mutex mutex_;
  std::condition_variable_any blocked_;
  bool notified_ KVTRIE_GUARDED_BY(mutex_) = false;
  std::coroutine_handle<> waiter_ KVTRIE_GUARDED_BY(mutex_);
  EventLoop* loop_ KVTRIE_GUARDED_BY(mutex_) = nullptr;
};

inline Task<> Sleep(Clock::duration duration) {
  Signal never;
  co_await never.Wait(After(duration));
}

// For an answer that may come after its reader has gone. The first one counts.
template <typename T>
class Mailbox {
 public:
  void Fill(Result<T> answer) {
    const MutexLock lock(mutex_);
    if (!answer_) answer_ = std::move(answer);
    filled_.Notify();
  }

  Task<Result<T>> Await() {
    co_await filled_.Wait();
    co_return Answer();
  }

 private:
  Result<T> Answer() {
    const MutexLock lock(mutex_);
    return answer_.value_or(Error(Code::kUnavailable, "there is no answer"));
  }

  Signal filled_;
  Mutex mutex_;
  std::optional<Result<T>> answer_ KVTRIE_GUARDED_BY(mutex_);
};

}  // namespace kvtrie
