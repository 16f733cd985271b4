#include <nccl.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <thread>

#include "tests/emulation/emulation.h"

kvtrie::test::MockNccl kvtrie::test::mock_nccl;

struct MockCommunicator {
  size_t width = 0;
  bool blocks = false;
  bool has_met = false;
  int polls_left = 0;  // Until a call that does not block has settled.
  std::atomic<bool> is_aborted = false;
  std::atomic<int> running = 0;
};

namespace {

using kvtrie::test::mock_nccl;

void SleepWhile(const std::function<bool()>& holds) {
  while (holds()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

ncclResult_t Begun(ncclComm_t communicator) {
  if (communicator->blocks) return ncclSuccess;
  communicator->polls_left = 2;
  return ncclInProgress;
}

// Like a kernel that was aborted, it touches its buffers once more.
ncclResult_t Enqueue(ncclComm_t communicator, cudaStream_t stream, std::function<void()> work) {
  if (communicator->polls_left > 0) std::abort();
  ++communicator->running;
  const auto kernel = [communicator, work = std::move(work)] {
    SleepWhile([=] { return mock_nccl.others_are_dead && !communicator->is_aborted; });
    work();
    --communicator->running;
  };
  if (kvtrie::emulation::Enqueue(stream, kernel) != cudaSuccess) std::abort();
  return Begun(communicator);
}

}  // namespace

ncclResult_t ncclGetVersion(int* release) {
  *release = mock_nccl.release;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "remote process exited"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int width, ncclUniqueId /*id*/, int /*rank*/,
                                    ncclConfig_t* config) {
  ++mock_nccl.communicators;
  const bool blocks = config->blocking != 0 || mock_nccl.blocks;
  SleepWhile([=] { return blocks && mock_nccl.others_are_dead; });
  *communicator = new MockCommunicator{static_cast<size_t>(width), blocks, !mock_nccl.others_are_dead};
  return Begun(*communicator);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* state) {
  communicator->polls_left = std::max(communicator->polls_left - 1, 0);
  *state = communicator->has_met && communicator->polls_left == 0 ? ncclSuccess : ncclInProgress;
  if (mock_nccl.reports_error) *state = ncclRemoteError;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  SleepWhile([] { return mock_nccl.abort_hangs.load(); });
  communicator->is_aborted = true;
  SleepWhile([=] { return communicator->running > 0; });
  delete communicator;
  --mock_nccl.communicators;
  return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* own, void* all, size_t count, ncclDataType_t /*type*/, ncclComm_t communicator,
                           cudaStream_t stream) {
  return Enqueue(communicator, stream, [=] {
    for (size_t rank = 0; rank < communicator->width; ++rank)
      std::memmove(static_cast<uint8_t*>(all) + rank * count, own, count);
  });
}

// The others add zeros.
ncclResult_t ncclReduceScatter(const void* all, void* own, size_t count, ncclDataType_t type, ncclRedOp_t /*operation*/,
                               ncclComm_t communicator, cudaStream_t stream) {
  return Enqueue(communicator, stream,
                 [=] { std::memmove(own, all, count * (type == ncclFloat32 ? sizeof(float) : 1)); });
}
