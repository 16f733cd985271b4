// The tags of gRPC's asynchronous operations.
#pragma once

#include <grpcpp/completion_queue.h>

#include "common/async/signal.h"

namespace kvtrie {

using Completion = std::function<void(bool ok)>;

// For one operation on a queue that RunCompletions serves.
inline void* TagOf(Completion completion) { return new Completion(std::move(completion)); }

// Until the queue has been shut down and is empty.
inline void RunCompletions(grpc::CompletionQueue& queue) {
  void* tag = nullptr;
  for (bool ok = false; queue.Next(&tag, &ok);) (*std::unique_ptr<Completion>(static_cast<Completion*>(tag)))(ok);
}

// Waits for the operation that `start` begins with the tag that it is given. False if gRPC says that it failed.
template <typename Start>
Task<bool> Complete(Start start) {
  struct Outcome {
    Signal done;
    bool ok = false;
  };
  const auto outcome = std::make_shared<Outcome>();
  start(TagOf([outcome](bool ok) {
    outcome->ok = ok;
    outcome->done.Notify();
  }));
  co_await outcome->done.Wait();
  co_return outcome->ok;
}

}  // namespace kvtrie
