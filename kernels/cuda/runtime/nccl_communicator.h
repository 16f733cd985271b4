#pragma once

#include <nccl.h>

#include <functional>
#include <memory>

#include "common/base/deadline.h"
#include "kernels/cuda/launch/shared_library.h"

namespace kvtrie::cuda {

inline Status RanksTimedOut() { return Error(Code::kUnavailable, "another rank did not reach a collective in time"); }

struct Nccl {
  // The copy that the process has loaded, if there is one.
  static Result<const Nccl*> Open();

  [[nodiscard]] Status StatusOf(ncclResult_t result) const;

  SharedLibrary library;
  KVTRIE_IMPORT(version, ncclGetVersion);
  KVTRIE_IMPORT(error_string, ncclGetErrorString);
  KVTRIE_IMPORT(new_id, ncclGetUniqueId);
  KVTRIE_IMPORT(init, ncclCommInitRankConfig);
  KVTRIE_IMPORT(async_error, ncclCommGetAsyncError);
  KVTRIE_IMPORT(abort, ncclCommAbort);
  KVTRIE_IMPORT(all_gather, ncclAllGather);
  KVTRIE_IMPORT(reduce_scatter, ncclReduceScatter);
};

// An NCCL communicator on a thread of its own, since any call to NCCL may hang, an abort too. That thread aborts it at
// the first failure, which every later call returns at once. One thread at a time may call.
class Communicator {
 public:
  // It may run after Run has returned, so it must own what it uses.
  using Call = std::function<ncclResult_t(ncclComm_t&)>;

  Communicator(const Nccl& nccl, int ordinal);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  // Waits until NCCL has queued the call's work, and fails at the deadline.
  Status Run(Call call, Deadline deadline);

  // Until the next Run, it fails at this deadline, or as soon as NCCL reports an error.
  void Watch(Deadline deadline);

  // It fails if this is a failure.
  void Note(Status status);

  [[nodiscard]] Status status() const;

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;
};

}  // namespace kvtrie::cuda
