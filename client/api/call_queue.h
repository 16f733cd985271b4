// The calls of one kind that a client has under way.
#pragma once

#include <atomic>
#include <memory>

#include "common/async/byte_budget.h"

namespace kvtrie {

// Any thread may call.
class CallQueue {
 public:
  // Counts a call for as long as it is kept.
  using Place = std::shared_ptr<void>;

  CallQueue(size_t max_calls, uint64_t max_bytes) : max_calls_(max_calls), budget_(max_bytes) {}

  Result<Place> Enter() {
    Place place(this, [](CallQueue* queue) { --queue->calls_; });
    if (calls_++ >= max_calls_) return Error(Code::kExhausted, max_calls_, " calls are under way");
    return place;
  }

  [[nodiscard]] ByteBudget& budget() { return budget_; }

 private:
  const size_t max_calls_;
  std::atomic<size_t> calls_ = 0;
  ByteBudget budget_;
};

// What the task gives, or why it found no place or could not go on.
template <typename T>
Task<Result<T>> RunIfPlaced(Status placed, Task<T> task) {
  KVTRIE_CO_RETURN_IF_ERROR(placed);
  try {
    co_return co_await task;
  } catch (const std::exception& error) {
    co_return Error(Code::kExhausted, "the client is out of memory or threads: ", error.what());
  }
}

}  // namespace kvtrie
