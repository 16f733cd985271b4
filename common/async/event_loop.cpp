#include "common/async/event_loop.h"

#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <span>

namespace kvtrie {
namespace {

constexpr size_t kMostSharedLoops = 4;

thread_local EventLoop* current_loop = nullptr;

}  // namespace

EventLoop::EventLoop() : epoll_(epoll_create1(EPOLL_CLOEXEC)), wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  epoll_event event = {.events = EPOLLIN | EPOLLET, .data = {.fd = wake_.get()}};
  if (epoll_.get() < 0 || wake_.get() < 0 || epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, wake_.get(), &event) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot start an event loop");
  thread_ = std::thread([this] { Run(); });
}

EventLoop::~EventLoop() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
    eventfd_write(wake_.get(), 1);
  }
  thread_.join();
}

// Out of line, since a compiler may keep a thread_local's address across a coroutine's change of threads.
[[gnu::noinline]] EventLoop* EventLoop::Current() { return current_loop; }

size_t EventLoop::SharedCount() {
  static const size_t count = std::clamp<size_t>(std::thread::hardware_concurrency(), 1, kMostSharedLoops);
  return count;
}

EventLoop& EventLoop::Shared(size_t index) {
  static Mutex mutex;
  static std::array<EventLoop*, kMostSharedLoops> loops{};
  const MutexLock lock(mutex);
  EventLoop*& loop = loops.at(index % SharedCount());
  if (loop == nullptr) loop = new EventLoop;
  return *loop;
}

EventLoop& EventLoop::NextShared() {
  static std::atomic<size_t> next = 0;
  return Shared(next++);
}

void EventLoop::Post(Callback callback) {
  const MutexLock lock(mutex_);
  posted_.push_back(std::move(callback));
  if (current_loop != this && std::exchange(asleep_, false)) eventfd_write(wake_.get(), 1);
}

void EventLoop::Dispatch(Callback callback) {
  if (Current() == this) {
    callback();
  } else {
    Post(std::move(callback));
  }
}

EventLoop::Timer EventLoop::At(Deadline due, Callback callback) {
  return timers_.emplace(Timer(due, ++last_timer_), std::move(callback)).first->first;
}

Status EventLoop::Watch(int descriptor, Callback on_ready) {
  epoll_event event = {.events = EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET, .data = {.fd = descriptor}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, descriptor, &event) != 0) return SystemError("watch a descriptor");
  watches_[descriptor] = std::move(on_ready);
  return {};
}

void EventLoop::Unwatch(int descriptor) {
  if (watches_.erase(descriptor) > 0) epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, descriptor, nullptr);
}

void EventLoop::Run() {
  current_loop = this;
  pthread_setname_np(pthread_self(), "kvtrie-loop");
  Deadline next_poll;
  for (std::vector<Callback> ready;; ready.clear()) {
    MutexLock lock(mutex_);
    if (stopping_ && posted_.empty()) return;
    const bool may_sleep = asleep_ = posted_.empty();
    lock.unlock();
    // Tasks that hand frames to each other take many rounds, and need not cost a system call for each.
    if (may_sleep || Passed(next_poll)) {
      Poll(may_sleep);
      next_poll = After(std::chrono::microseconds(100));
    }
    for (const Deadline now = Clock::now(); !timers_.empty() && timers_.begin()->first.first <= now;)
      timers_.extract(timers_.begin()).mapped()();
    lock.lock();
    asleep_ = false;
    ready.swap(posted_);
    lock.unlock();
    for (Callback& callback : ready) std::exchange(callback, {})();
  }
}

void EventLoop::Poll(bool may_sleep) {
  Clock::duration sleep = may_sleep ? std::chrono::hours(1) : std::chrono::hours(0);
  if (!timers_.empty()) sleep = std::clamp(timers_.begin()->first.first - Clock::now(), {}, sleep);
  std::array<epoll_event, 64> events{};
  int count = epoll_wait(epoll_.get(), events.data(), events.size(),
                         static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(sleep).count()));
  // After a pause of the process, a timer would otherwise take a peer that has spoken for a silent one.
  if (count < 0) count = epoll_wait(epoll_.get(), events.data(), events.size(), 0);
  for (const epoll_event& event : std::span(events).first(static_cast<size_t>(std::max(count, 0)))) {
    const int descriptor = event.data.fd;
    if (const auto watch = watches_.find(descriptor); watch != watches_.end())
      Callback(watch->second)();  // A copy, since it may end its own watch.
  }
}

}  // namespace kvtrie
