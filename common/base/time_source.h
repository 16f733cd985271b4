// The time that leases and times to live are judged by. A test can set it. Waits use the real clock.
#pragma once

#include <atomic>

#include "common/base/deadline.h"

namespace kvtrie {

// Any thread may call.
class TimeSource {
 public:
  static const TimeSource& Real() {
    static constinit const TimeSource real;
    return real;
  }

  [[nodiscard]] Clock::time_point Now() const { return Clock::now() + ahead_.load(); }
  [[nodiscard]] WallTime WallNow() const {
    return kvtrie::WallNow() + std::chrono::floor<std::chrono::milliseconds>(ahead_.load());
  }

  void Advance(Clock::duration by) { ahead_ = ahead_.load() + by; }

 private:
  std::atomic<Clock::duration> ahead_{};
};

}  // namespace kvtrie
