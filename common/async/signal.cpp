#include "common/async/signal.h"

namespace kvtrie {

void Signal::Notify() {
  const MutexLock lock(mutex_);
  notified_ = true;
  if (waiter_) {
    loop_->Post(std::exchange(waiter_, {}));
  } else {
    blocked_.notify_one();
  }
}

bool Signal::Suspend(std::coroutine_handle<> task, Deadline deadline) {
  EventLoop* const loop = EventLoop::Current();
  const MutexLock lock(mutex_);
  while (loop == nullptr && !notified_ && !Passed(deadline)) blocked_.wait_until(mutex_, deadline);
  if (loop == nullptr || notified_) return false;
  if (deadline != Deadline::max()) {
    timer_ = loop->At(deadline, [this] {
      MutexLock waking(mutex_);
      const std::coroutine_handle<> waiter = std::exchange(waiter_, {});
      waking.unlock();
      if (waiter) waiter.resume();
    });
  }
  waiter_ = task;
  loop_ = loop;
  return true;
}

bool Signal::TakeNotice() {
  if (const auto timer = std::exchange(timer_, {})) EventLoop::Current()->Cancel(*timer);
  const MutexLock lock(mutex_);
  return std::exchange(notified_, false);
}

}  // namespace kvtrie
