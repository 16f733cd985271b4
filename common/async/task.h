// Coroutines. On an event loop a task gives the thread up while it waits. On any other thread it blocks instead.
//
// g++ 12 miscompiles some expressions that hold a co_await. So give its result a name before testing it, keep it out
// of ?: && and ||, and pass it no braced temporary and no lambda that owns anything.
#pragma once

#include <atomic>
#include <coroutine>
#include <exception>
#include <optional>
#include <utility>

#include "common/base/result.h"

namespace kvtrie {

// NOLINTBEGIN(readability-convert-member-functions-to-static): the compiler calls these on an object.
template <typename T>
struct TaskValue {
  void return_value(T returned) { value.emplace(std::move(returned)); }
  T Take() { return *std::move(value); }  // NOLINT(bugprone-unchecked-optional-access)

  std::optional<T> value;
};

template <>
struct TaskValue<void> {
  void return_void() {}
  void Take() {}
};

// It starts when it is awaited. What its references point to must last until then and throughout.
template <typename T = void>
class [[nodiscard]] Task {
 public:
  struct promise_type;  // NOLINT(readability-identifier-naming)
  using Handle = std::coroutine_handle<promise_type>;

  struct Ending : std::suspend_always {
    void await_suspend(Handle ended) noexcept {
      if (ended.promise().other_is_there.exchange(true)) ended.promise().caller.resume();
    }
  };

  struct promise_type : TaskValue<T> {  // NOLINT(readability-identifier-naming)
    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    std::suspend_always initial_suspend() { return {}; }
    Ending final_suspend() noexcept { return {}; }
    void unhandled_exception() { thrown = std::current_exception(); }

    std::coroutine_handle<> caller = std::noop_coroutine();
    // Of the task's end and the caller's suspension, the later resumes the caller. So a loop over tasks that never wait
    // does not grow the stack, even without tail calls.
    std::atomic<bool> other_is_there = false;
    std::exception_ptr thrown;
  };

  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Task& operator=(Task&&) = delete;
  ~Task() {
    if (handle_) handle_.destroy();
  }

  bool await_ready() { return false; }
  bool await_suspend(std::coroutine_handle<> caller) {
    promise_type& promise = handle_.promise();
    promise.caller = caller;
    handle_.resume();
    return !promise.other_is_there.exchange(true);
  }
  T await_resume() {
    if (handle_.promise().thrown) std::rethrow_exception(handle_.promise().thrown);
    return handle_.promise().Take();
  }

 private:
  explicit Task(Handle handle) : handle_(handle) {}

  Handle handle_;
};
// NOLINTEND(readability-convert-member-functions-to-static)

// Runs a task to its end on this thread, which must not be an event loop's unless the task never waits.
template <typename T>
T SyncWait(Task<T> task) {
  if (task.await_suspend(std::noop_coroutine())) std::terminate();
  return task.await_resume();
}

}  // namespace kvtrie

#define KVTRIE_CO_RETURN_IF_ERROR(expression) \
  do {                                        \
    ::kvtrie::Status failure = (expression);  \
    if (!failure.ok()) co_return failure;     \
  } while (false)
