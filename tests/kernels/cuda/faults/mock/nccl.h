// NCCL for rank 0 of a team whose other ranks say the same as it does, on the emulation of CUDA.
#pragma once

#include <cuda_runtime.h>

#include <atomic>

// NOLINTBEGIN(readability-identifier-naming, performance-enum-size): NVIDIA's names.
enum ncclResult_t { ncclSuccess, ncclRemoteError, ncclInProgress };
enum ncclDataType_t { ncclUint8, ncclFloat32 };
enum ncclRedOp_t { ncclSum };

using ncclComm_t = struct MockCommunicator*;

struct ncclUniqueId {
  uint64_t internal;
};

struct ncclConfig_t {
  int blocking;
  int maxCTAs;
};

#define NCCL_CONFIG_INITIALIZER {1, 0}

extern "C" {
ncclResult_t ncclGetVersion(int* release);
const char* ncclGetErrorString(ncclResult_t result);
ncclResult_t ncclGetUniqueId(ncclUniqueId* id);
ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int width, ncclUniqueId id, int rank,
                                    ncclConfig_t* config);
ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* state);
ncclResult_t ncclCommAbort(ncclComm_t communicator);
ncclResult_t ncclAllGather(const void* own, void* all, size_t count, ncclDataType_t type, ncclComm_t communicator,
                           cudaStream_t stream);
ncclResult_t ncclReduceScatter(const void* all, void* own, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                               ncclComm_t communicator, cudaStream_t stream);
}
// NOLINTEND(readability-identifier-naming, performance-enum-size)

namespace kvtrie::test {

struct MockNccl {
  std::atomic<int> release = 22809;
  std::atomic<bool> blocks = false;           // As with NCCL_COMM_BLOCKING=1.
  std::atomic<bool> others_are_dead = false;  // Then a collective ends only by an abort.
  std::atomic<bool> reports_error = false;
  std::atomic<bool> abort_hangs = false;  // Before it has ended any collective.
  std::atomic<int> communicators = 0;
};

extern MockNccl mock_nccl;

}  // namespace kvtrie::test
