// Ordered messages between two processes.
#pragma once

#include <sched.h>

#include <algorithm>
#include <functional>
#include <stop_token>
#include <string>

#include "common/base/bytes.h"
#include "common/base/deadline.h"
#include "common/base/limits.h"
#include "common/base/result.h"

namespace kvtrie {

inline constexpr size_t kMaxHeadBytes = 760;

// The largest body towards a client. It holds a frame of a MiB of KV with its envelope, which is then checked and
// decoded where it arrives.
inline constexpr size_t kMaxBodyBytes = kMiB + 4096;

// The largest body towards a node, which copies one out while the next is on its way.
inline constexpr size_t kMaxUploadBytes = 256 * 1024 + 4096;

// How long to poll before sleeping. Waking a thread takes as long as moving 256 KiB.
inline constexpr auto kPollTime = std::chrono::microseconds(100);

// Gives way between two polls. False if the thread should sleep instead: where other work wants the core, a yield costs
// a whole time slice, while a sleeper is woken ahead of that work.
inline bool YieldBetweenPolls() {
  constexpr auto kTimeSlice = std::chrono::milliseconds(1);
  thread_local Deadline crowded_until;
  const Deadline before = Clock::now();
  if (before < crowded_until) return false;
  sched_yield();
  const Clock::duration took = Clock::now() - before;
  if (took > kTimeSlice) crowded_until = After(20 * std::min<Clock::duration>(took, 10 * kTimeSlice));
  return true;
}

struct Wait {
  Deadline deadline;
  std::stop_token stop;

  // Why waiting is over, if it is.
  [[nodiscard]] Status Check() const {
    if (stop.stop_requested()) return {Code::kUnavailable, "the call was stopped"};
    if (Passed(deadline)) return {Code::kDeadlineExceeded, "the deadline passed"};
    return {};
  }
};

// One thread calls at a time, and does all the work: nothing moves between calls. After a failure, a passed deadline
// included, the pipe touches none of the caller's memory and can only be dropped.
class Pipe {
 public:
  // The bytes are the pipe's, for as long as the handler runs. It may not call the pipe. True asks for another message.
  using Handler = std::function<bool(ByteSpan head, ByteSpan body)>;

  Pipe() = default;
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  virtual ~Pipe() = default;

  // It waits while the peer is behind.
  virtual Status Send(ByteSpan head, ByteSpan body, const Wait& wait) = 0;

  // The handler may change `wait`.
  virtual Status Receive(const Handler& handler, const Wait& wait) = 0;

  // Whether no message is waiting and the peer is still there, as far as can be told at once.
  virtual bool Quiet() = 0;

  // What carries it: shared_memory, or UCX's name for a transport. It is known once a message has been received.
  [[nodiscard]] virtual std::string lane() const = 0;
};

}  // namespace kvtrie
