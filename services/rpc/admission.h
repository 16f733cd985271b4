#pragma once

#include <array>
#include <condition_variable>
#include <memory>

#include "common/base/mutex.h"
#include "common/base/result.h"
#include "services/caller.h"
#include "services/metrics.h"
#include "services/storage/memory/memory_budget.h"

namespace kvtrie {

// Bounds the memory that a node's transfers and connections take beside their frames, each kind by itself. So a flood
// of writes leaves room for hand-offs and reads, and one tenant leaves some for the others. Any thread may call.
class Admission {
 public:
  enum class Kind : uint8_t {
    kWrite,
    kHandOff,
    kRead,
    kSocket,
    kRing,
    kGrpcMessage,  // These two are gRPC's, and come on top of --memory.
    kGrpcThread,
  };

  // The bytes count until this is destroyed.
  using Slot = std::shared_ptr<void>;

  // What an open transfer takes, and a connection with the buffers of TLS.
  static constexpr uint64_t kTransferBytes = 2048;
  static constexpr uint64_t kSocketBytes = uint64_t{32} * 1024;

  // A call that holds a thread, as a profile's transfer does, counts as this much.
  static constexpr uint64_t kThreadBytes = kMiB;

  // Or a node of a few MiB could not be reached at all. What is taken past this comes out of the budget.
  static constexpr uint64_t kUnchargedBytes = 96 * kMiB;

  Admission(MemoryBudget& budget, NodeMetrics& metrics);

  // Only the refusal of a transfer is counted.
  Result<Slot> Enter(const Caller& caller, Kind kind, uint64_t bytes = kTransferBytes);

  [[nodiscard]] uint64_t limit(Kind kind) const { return limits_.at(static_cast<size_t>(kind)); }

  // Refuses new transfers, and waits for the others. False if some outlast the deadline.
  bool Close(Deadline deadline);

 private:
  using Amounts = std::array<uint64_t, static_cast<size_t>(Kind::kGrpcThread) + 1>;

  void Charge() KVTRIE_REQUIRES(mutex_);

  MemoryBudget* budget_;
  NodeMetrics* metrics_;
  const Amounts limits_;

  Mutex mutex_;
  std::condition_variable_any left_;
  std::map<std::string, Amounts> by_tenant_ KVTRIE_GUARDED_BY(mutex_);
  Amounts all_ KVTRIE_GUARDED_BY(mutex_){};
  uint64_t charged_ KVTRIE_GUARDED_BY(mutex_) = 0;
  size_t transfers_ KVTRIE_GUARDED_BY(mutex_) = 0;
  bool closed_ KVTRIE_GUARDED_BY(mutex_) = false;
};

}  // namespace kvtrie
