#pragma once

#include <algorithm>
#include <vector>

#include "common/async/spawn.h"

namespace kvtrie {

// The event loops on which a node's transfers run, however many those are.
class Workers {
 public:
  static size_t Count() { return std::clamp<size_t>(std::thread::hardware_concurrency(), 2, 16); }

  Workers() = default;
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers() { tasks_.Wait(); }

  // Any thread may call these. The loops take turns.
  EventLoop& Next() { return loops_[next_++ % loops_.size()]; }
  TaskGroup& tasks() { return tasks_; }

 private:
  std::vector<EventLoop> loops_{Count()};
  std::atomic<size_t> next_ = 0;
  TaskGroup tasks_;
};

}  // namespace kvtrie
