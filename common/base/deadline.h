#pragma once

#include <chrono>

namespace kvtrie {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;

inline Deadline After(Clock::duration duration) { return Clock::now() + duration; }
inline bool Passed(Deadline deadline) { return Clock::now() >= deadline; }

}  // namespace kvtrie
