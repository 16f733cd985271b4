#pragma once

#include <cmath>

#include "common/base/deadline.h"

namespace kvtrie {

// The share of about the last ten seconds in which a node could not have answered, whether it was stopped, starved of
// CPU or held up by its own lock. It is told by how late a regular tick comes.
class StallMeter {
 public:
  StallMeter(Clock::duration interval, Clock::time_point now) : interval_(interval), last_(now) {}

  double Tick(Clock::time_point now) {
    using Seconds = std::chrono::duration<double>;
    constexpr Seconds kMemory(10);
    const Seconds gap = now - last_;
    last_ = now;
    const double stalled = gap > 2 * interval_ ? (gap - interval_) / gap : 0;
    return share_ = stalled + (share_ - stalled) * std::exp(-gap / kMemory);
  }

 private:
  Clock::duration interval_;
  Clock::time_point last_;
  double share_ = 0;
};

}  // namespace kvtrie
