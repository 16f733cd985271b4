#include "common/async/spawn.h"

namespace kvtrie {
namespace {

// A coroutine that frees itself.
struct Detached {
  // NOLINTBEGIN(readability-convert-member-functions-to-static, readability-identifier-naming)
  struct promise_type {
    Detached get_return_object() { return {std::coroutine_handle<promise_type>::from_promise(*this)}; }
    std::suspend_always initial_suspend() { return {}; }
    std::suspend_never final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() {}
  };
  // NOLINTEND(readability-convert-member-functions-to-static, readability-identifier-naming)

  std::coroutine_handle<> handle;
};

// Locals end before arguments, even after an exception.
Detached RunDetached(Task<> task, [[maybe_unused]] std::shared_ptr<void> hold) {
  Task<> own = std::move(task);
  co_await own;
}

}  // namespace

void Spawn(EventLoop& loop, Task<> task, std::shared_ptr<void> hold) {
  loop.Post(RunDetached(std::move(task), std::move(hold)).handle);
}

void TaskGroup::Spawn(EventLoop& loop, Task<> task) { kvtrie::Spawn(loop, std::move(task), Hold()); }

std::shared_ptr<void> TaskGroup::Hold() {
  {
    const MutexLock lock(state_->mutex);
    ++state_->running;
  }
  return {state_.get(), [state = state_](State* /*same*/) {
            const MutexLock lock(state->mutex);
            if (--state->running == 0) state->ended.notify_all();
          }};
}

bool TaskGroup::Wait(Deadline deadline) {
  const MutexLock lock(state_->mutex);
  while (state_->running > 0 && !Passed(deadline)) state_->ended.wait_until(state_->mutex, deadline);
  return state_->running == 0;
}

}  // namespace kvtrie
