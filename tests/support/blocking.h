// Transports, for tests that would rather block.
#pragma once

#include "common/async/spawn.h"
#include "common/buffer/buffer_pool.h"
#include "common/transport/blocking_put.h"
#include "tests/support/waiting.h"

namespace kvtrie::test {

inline SharedBytes CopyOf(std::string_view text) { return ShareBuffer(Bytes(text.begin(), text.end())); }

inline Status FetchBlocking(Transport& transport, const v1::FetchRequest& request,
                            const std::function<Status(const FetchedFrame&)>& take, Deadline deadline = Soon(),
                            const std::stop_token& stop = {}) {
  const Transport::FrameSink sink = {[&take](FetchedFrame& frame) -> Task<Status> { co_return take(frame); }};
  return SyncWait(transport.Fetch(request, sink, deadline, stop));
}

// Runs a task on an event loop, and waits for it.
inline void RunOnLoop(Task<> task) {
  TaskGroup group;
  group.Spawn(EventLoop::NextShared(), std::move(task));
  group.Wait();
}

// RDMA's transport in scripts/test-rdma. Elsewhere UCX runs the same code through its own shared memory.
inline std::string UcxTransport() {
  const char* const named = std::getenv("KVTRIE_TEST_RDMA");  // NOLINT(concurrency-mt-unsafe)
  return named != nullptr ? named : "sysv";
}

// The label of its transfers.
inline std::string UcxLane() { return UcxTransport() == "rc" ? "rc_verbs" : UcxTransport(); }

}  // namespace kvtrie::test
