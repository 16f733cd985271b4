#include "client/parallel/device.h"

#include <dlfcn.h>

#include <cstdlib>

namespace kvtrie {
namespace {

// A step gives puts a share of the engine's time since the last, so that they keep up with a prefill and hardly delay
// decoding.
constexpr int kEngineTimePerPutTime = 4;
constexpr Clock::duration kMostPutTime = std::chrono::milliseconds(100);

}  // namespace

Result<const GpuLibrary*> LoadGpuLibrary() {
  // NOLINTBEGIN(concurrency-mt-unsafe): we never set the environment, and glibc keeps dlerror by thread.
  static const auto kLibrary = []() -> Result<const GpuLibrary*> {
    const char* const named = std::getenv("KVTRIE_CUDA_LIBRARY");
    void* const file = dlopen(named != nullptr ? named : "libkvtrie_cuda.so", RTLD_NOW | RTLD_LOCAL);
    void* const entry = file == nullptr ? nullptr : dlsym(file, GpuLibrary::kEntry);
    if (entry == nullptr) return Error(Code::kUnavailable, "the CUDA part of kvtrie did not load: ", dlerror());
    const GpuLibrary* const library = reinterpret_cast<decltype(&KvtrieGpuLibrary)>(entry)();
    if (library->release == KVTRIE_VERSION) return library;
    return Error(Code::kIncompatible, "the CUDA part of kvtrie is of release ", library->release, ", not ",
                 KVTRIE_VERSION);
  }();
  // NOLINTEND(concurrency-mt-unsafe)
  return kLibrary;
}

Result<const GpuLibrary*> LoadGpuLibraryWithNccl() {
  Result<const GpuLibrary*> library = LoadGpuLibrary();
  if (library.ok() && (*library)->connect == nullptr) return Error(Code::kUnavailable, "kvtrie was built without NCCL");
  return library;
}

Result<Accelerator*> Device::Open(int ordinal) {
  const MutexLock lock(mutex_);
  if (!accelerator_) {
    const Result<const GpuLibrary*> library = LoadGpuLibrary();
    KVTRIE_RETURN_IF_ERROR(library.status());
    options_.ordinal = ordinal;
    Result<std::unique_ptr<Accelerator>> opened = (*library)->open(options_);
    KVTRIE_RETURN_IF_ERROR(opened.status());
    accelerator_ = *std::move(opened);
  }
  if (ordinal != options_.ordinal)
    return Invalid("this client works on GPU ", options_.ordinal, ", so GPU ", ordinal, " needs another");
  return accelerator_.get();
}

Status Device::Join(int ordinal, std::shared_ptr<Collective> collective, Deadline deadline, Clock::duration timeout) {
  if (scheduler() != nullptr) return Invalid("this client has joined a team already");
  const Result<Accelerator*> accelerator = Open(ordinal);
  KVTRIE_RETURN_IF_ERROR(accelerator.status());
  Result<std::unique_ptr<Team>> team = (*accelerator)->Join(std::move(collective), deadline, timeout);
  KVTRIE_RETURN_IF_ERROR(team.status());
  const MutexLock lock(mutex_);
  if (team_) return Invalid("this client has joined a team already");
  team_ = *std::move(team);
  scheduler_ = std::make_unique<CollectiveScheduler>(*team_);
  return {};
}

Status Device::Step(void* stream) {
  CollectiveScheduler* const own = scheduler();
  if (own == nullptr) return {};
  KVTRIE_RETURN_IF_ERROR(own->error());
  MutexLock lock(mutex_);
  Accelerator& accelerator = *accelerator_;
  Team& team = *team_;
  lock.unlock();
  // Two communicators that run at once, in an order that differs by rank, can deadlock. The engine's own stream may
  // take longer than any timeout of ours, but the others may be waiting for this thread. If a wait fails, the other
  // ranks still expect this one at the step.
  if (const auto fence = accelerator.Mark(stream); fence.ok()) {
    std::ignore = (*fence)->Wait(Deadline::max());
    team.AwaitDevice();
  }
  Status status = own->Step(After(std::min((Clock::now() - stepped_) / kEngineTimePerPutTime, kMostPutTime)));
  stepped_ = Clock::now();
  return status;
}

CollectiveScheduler* Device::scheduler() {
  const MutexLock lock(mutex_);
  return scheduler_.get();
}

}  // namespace kvtrie
