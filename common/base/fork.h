// A forked child has none of its parent's threads but shares gRPC's descriptors, so a call there would hang the child
// and hand the parent events that point into the child's memory.
#pragma once

#include <unistd.h>

#include <atomic>

#include "common/base/result.h"

namespace kvtrie {

inline std::atomic<pid_t> first_calling_process = 0;

// If so, nothing that has threads or connections may be used or destroyed.
inline bool ForkedAfterFirstCall() {
  const pid_t first = first_calling_process;
  return first != 0 && first != getpid();
}

// It comes before anything that starts a thread or a connection.
inline Status NoteCall() {
  pid_t none = 0;
  if (first_calling_process.compare_exchange_strong(none, getpid()) || !ForkedAfterFirstCall()) return {};
  return {Code::kUnavailable, "this process was forked from one that had used kvtrie: fork earlier, or use spawn"};
}

}  // namespace kvtrie
