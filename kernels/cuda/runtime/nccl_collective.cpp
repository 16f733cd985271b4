#include "kernels/cuda/runtime/nccl_collective.h"

#include <nccl.h>

#include <condition_variable>
#include <thread>

#include "common/base/mutex.h"
#include "kernels/cuda/runtime/context.h"

namespace kvtrie::cuda {
namespace {

// Each takes an SM from the engine while it runs, and buffers for good.
constexpr int kMostChannels = 8;

constexpr auto kWatchInterval = std::chrono::milliseconds(100);

Status NcclFailure(ncclResult_t result) {
  return Error(Code::kUnavailable, "NCCL failed: ", ncclGetErrorString(result));
}

Status RanksTimedOut() { return Error(Code::kUnavailable, "another rank did not reach a collective in time"); }

// The communicator is non-blocking, since a blocking call could wait for a dead rank for ever.
class NcclCollective final : public Collective {
 public:
  NcclCollective(uint32_t rank, uint32_t width)
      : rank_(rank), width_(width), watchdog_([this](const std::stop_token& stop) { Watch(stop); }) {}
  NcclCollective(const NcclCollective&) = delete;
  NcclCollective& operator=(const NcclCollective&) = delete;

  // Destroying it in good order would wait for the others.
  ~NcclCollective() override {
    watchdog_ = {};
    if (communicator_ != nullptr) ncclCommAbort(communicator_);
  }

  Status Connect(const ncclUniqueId& id, Deadline deadline) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    config.maxCTAs = kMostChannels;
    return Settle(
        ncclCommInitRankConfig(&communicator_, static_cast<int>(width_), id, static_cast<int>(rank_), &config),
        deadline);
  }

  [[nodiscard]] uint32_t rank() const override { return rank_; }
  [[nodiscard]] uint32_t width() const override { return width_; }

  Status AllGather(void* all, size_t bytes, void* stream, Deadline deadline) override {
    KVTRIE_RETURN_IF_ERROR(broken_);
    return Settle(ncclAllGather(static_cast<uint8_t*>(all) + rank_ * bytes, all, bytes, ncclUint8, communicator_,
                                static_cast<cudaStream_t>(stream)),
                  deadline);
  }

  Status ReduceScatter(const void* all, void* own, size_t count, Summand summand, void* stream,
                       Deadline deadline) override {
    KVTRIE_RETURN_IF_ERROR(broken_);
    return Settle(ncclReduceScatter(all, own, count, summand == Summand::kFloat ? ncclFloat32 : ncclUint8, ncclSum,
                                    communicator_, static_cast<cudaStream_t>(stream)),
                  deadline);
  }

  Status Await(void* stream, Deadline deadline) override {
    while (true) {
      KVTRIE_RETURN_IF_ERROR(LetWatch(deadline));
      const cudaError_t state = cudaStreamQuery(static_cast<cudaStream_t>(stream));
      KVTRIE_RETURN_IF_ERROR(LetWatch(Deadline::max()));
      KVTRIE_RETURN_IF_ERROR(Settle(ncclInProgress, deadline));
      if (state == cudaSuccess) return {};
      if (state != cudaErrorNotReady) return GiveUp(Checked(state, "finish a collective"));
      if (Passed(deadline)) return GiveUp(RanksTimedOut());
      std::this_thread::yield();
    }
  }

 private:
  // A thread that loads a kernel can hold the driver's lock until our collective ends, and so keep Await inside CUDA.
  // This thread makes no CUDA call before it aborts.
  void Watch(const std::stop_token& stop) {
    std::condition_variable_any stopped;
    const MutexLock lock(mutex_);
    while (!stopped.wait_for(mutex_, stop, kWatchInterval, [&stop] { return stop.stop_requested(); })) {
      if (Passed(watched_)) std::ignore = GiveUp(RanksTimedOut());
    }
  }

  // Until the next call, only the watchdog may touch the communicator and broken_, and only after this deadline.
  Status LetWatch(Deadline deadline) {
    const MutexLock lock(mutex_);
    if (broken_.ok() || deadline == Deadline::max()) watched_ = deadline;
    return broken_;
  }

  // Waits until NCCL has queued a call's work.
  Status Settle(ncclResult_t result, Deadline deadline) {
    while (result == ncclInProgress) {
      if (const ncclResult_t asked = ncclCommGetAsyncError(communicator_, &result); asked != ncclSuccess)
        result = asked;
      if (result != ncclInProgress) break;
      if (Passed(deadline)) return GiveUp(RanksTimedOut());
      std::this_thread::yield();
    }
    return result == ncclSuccess ? Status() : GiveUp(NcclFailure(result));
  }

  Status GiveUp(Status cause) {
    if (communicator_ != nullptr) ncclCommAbort(std::exchange(communicator_, nullptr));
    return broken_ = std::move(cause);
  }

  uint32_t rank_;
  uint32_t width_;
  ncclComm_t communicator_ = nullptr;
  Status broken_;

  Mutex mutex_;
  Deadline watched_ KVTRIE_GUARDED_BY(mutex_) = Deadline::max();
  std::jthread watchdog_;  // Last, since it uses the rest.
};

}  // namespace

Result<Bytes> NewNcclId() {
  ncclUniqueId id{};
  if (const ncclResult_t result = ncclGetUniqueId(&id); result != ncclSuccess) return NcclFailure(result);
  Bytes bytes;
  AppendField(bytes, id);
  return bytes;
}

Result<std::shared_ptr<Collective>> ConnectNccl(ByteSpan id, int ordinal, uint32_t rank, uint32_t width,
                                                Deadline deadline) {
  if (id.size() != sizeof(ncclUniqueId))
    return Invalid("a team's id has ", sizeof(ncclUniqueId), " bytes, not ", id.size());
  const DeviceScope scope(ordinal);
  KVTRIE_RETURN_IF_ERROR(scope.status());
  auto collective = std::make_shared<NcclCollective>(rank, width);
  KVTRIE_RETURN_IF_ERROR(collective->Connect(FieldReader(id).Read<ncclUniqueId>(), deadline));
  return {std::move(collective)};
}

}  // namespace kvtrie::cuda
