#pragma once

#include <coroutine>
#include <functional>
#include <map>
#include <thread>
#include <unordered_map>
#include <vector>

#include "common/base/deadline.h"
#include "common/base/descriptor.h"
#include "common/base/mutex.h"

namespace kvtrie {

// A thread that runs callbacks as descriptors become ready and timers fall due. No callback may block for long.
class EventLoop {
 public:
  using Callback = std::function<void()>;
  using Timer = std::pair<Deadline, uint64_t>;

  // It throws std::system_error for want of descriptors or threads.
  EventLoop();
  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;

  // It runs what was posted first. Its tasks must have ended.
  ~EventLoop();

  // Null on other threads.
  static EventLoop* Current();

  // Those of all clients of the process, which start at first use and never end. Indexes wrap around.
  static EventLoop& Shared(size_t index);
  static EventLoop& NextShared();
  static size_t SharedCount();

  // Any thread may call these two. Callbacks run in the order of their posting. Dispatch runs it at once on the loop.
  void Post(Callback callback);
  void Dispatch(Callback callback);

  // Only the loop's thread may call the rest. A watch is edge-triggered, for reading and writing.
  Timer At(Deadline due, Callback callback);
  void Cancel(const Timer& timer) { timers_.erase(timer); }
  Status Watch(int descriptor, Callback on_ready);
  void Unwatch(int descriptor);

  // `co_await loop.Enter()` goes on there, after what is ready to run. A task that is on no loop stays where it is.
  struct Entrance : std::suspend_always {
    EventLoop* loop = nullptr;

    [[nodiscard]] bool await_ready() const { return loop == nullptr || Current() == nullptr; }
    void await_suspend(std::coroutine_handle<> task) const { loop->Post(task); }
  };
  Entrance Enter() { return {{}, this}; }
  static Entrance Yield() { return {{}, Current()}; }

 private:
  void Run();
  void Poll(bool may_sleep);

  Descriptor epoll_;
  Descriptor wake_;
  std::map<Timer, Callback> timers_;
  uint64_t last_timer_ = 0;
  std::unordered_map<int, Callback> watches_;

  Mutex mutex_;
  std::vector<Callback> posted_ KVTRIE_GUARDED_BY(mutex_);
  bool asleep_ KVTRIE_GUARDED_BY(mutex_) = false;
  bool stopping_ KVTRIE_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace kvtrie
