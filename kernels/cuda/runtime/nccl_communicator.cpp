#include "kernels/cuda/runtime/nccl_communicator.h"

#include <condition_variable>
#include <optional>
#include <thread>

#include "common/base/mutex.h"
#include "kernels/cuda/runtime/aborts.h"
#include "kernels/cuda/runtime/context.h"

namespace kvtrie::cuda {
namespace {

constexpr int kLeastNccl = 21700;  // 2.17, the first that can limit its SMs.
constexpr auto kWatchInterval = std::chrono::milliseconds(10);

// How long the end of a communicator waits for its abort, so that a process seldom exits in the middle of one.
constexpr auto kAbortPatience = std::chrono::seconds(2);

}  // namespace

Result<const Nccl*> Nccl::Open() {
  Result<SharedLibrary> library = SharedLibrary::Open({"libnccl.so.2"});
  KVTRIE_RETURN_IF_ERROR(library.status());
  static const auto* const kNccl = new Nccl{*std::move(library)};  // An abort's thread may outlive main.
  KVTRIE_RETURN_IF_ERROR(kNccl->library.status());
  int release = 0;
  KVTRIE_RETURN_IF_ERROR(kNccl->StatusOf(kNccl->version(&release)));
  if (release < kLeastNccl) return Error(Code::kUnavailable, "a team needs NCCL 2.17 or later, not ", release);
  return kNccl;
}

Status Nccl::StatusOf(ncclResult_t result) const {
  return result == ncclSuccess ? Status() : Error(Code::kUnavailable, "NCCL failed: ", error_string(result));
}

struct Communicator::Shared {
  void Note(Status status) KVTRIE_REQUIRES(mutex) {
    if (status.ok() || !broken.ok()) return;
    broken = std::move(status);
    broken_at = Clock::now();
    abort = BeginAbort();
    changed.notify_all();
  }

  // While NCCL is in progress, it asks again.
  void Settle(const Nccl& nccl, const Call& work, ncclComm_t& handle) KVTRIE_REQUIRES(mutex) {
    const auto unlocked = [&](const auto& step) KVTRIE_REQUIRES(mutex) {
      const MutexUnlock unlock(mutex);
      return step(handle);
    };
    const auto ask = [&nccl](ncclComm_t own) {
      std::this_thread::yield();
      ncclResult_t state = ncclSuccess;
      const ncclResult_t asked = nccl.async_error(own, &state);
      return asked == ncclSuccess ? state : asked;
    };
    ncclResult_t result = unlocked(work);
    while (result == ncclInProgress && broken.ok()) result = unlocked(ask);
    Note(nccl.StatusOf(result));
  }

  void Serve(const Nccl& nccl, int ordinal) {
    const DeviceScope scope(ordinal);
    ncclComm_t handle = nullptr;
    MutexLock lock(mutex);
    Note(scope.status());
    while (broken.ok()) {
      if (call) {
        Settle(nccl, call, handle);
        call = nullptr;
        changed.notify_all();
      } else if (!watched) {
        changed.wait(mutex);
      } else if (Passed(*watched)) {
        Note(RanksTimedOut());
      } else if (changed.wait_for(mutex, kWatchInterval) == std::cv_status::timeout && watched) {
        Settle(nccl, [](ncclComm_t /*handle*/) { return ncclInProgress; }, handle);
      }
    }
    std::shared_ptr<void> under_way = std::move(abort);
    lock.unlock();
    if (handle != nullptr) nccl.abort(handle);
    under_way.reset();
    lock.lock();
    has_ended = true;
    changed.notify_all();
  }

  Mutex mutex;
  std::condition_variable_any changed;
  Call call KVTRIE_GUARDED_BY(mutex);
  std::optional<Deadline> watched KVTRIE_GUARDED_BY(mutex);
  Status broken KVTRIE_GUARDED_BY(mutex);
  Clock::time_point broken_at KVTRIE_GUARDED_BY(mutex);
  std::shared_ptr<void> abort KVTRIE_GUARDED_BY(mutex);
  bool has_ended KVTRIE_GUARDED_BY(mutex) = false;
};

Communicator::Communicator(const Nccl& nccl, int ordinal) : shared_(std::make_shared<Shared>()) {
  std::thread([shared = shared_, &nccl, ordinal] { shared->Serve(nccl, ordinal); }).detach();
}

// Destroying it in good order would wait for the others.
Communicator::~Communicator() {
  Shared& own = *shared_;
  const MutexLock lock(own.mutex);
  own.Note(Error(Code::kUnavailable, "the team has ended"));
  own.changed.wait_until(own.mutex, own.broken_at + kAbortPatience,
                         [&own]() KVTRIE_REQUIRES(own.mutex) { return own.has_ended; });
}

Status Communicator::Run(Call call, Deadline deadline) {
  Shared& own = *shared_;
  const MutexLock lock(own.mutex);
  KVTRIE_RETURN_IF_ERROR(own.broken);
  own.call = std::move(call);
  own.watched.reset();
  own.changed.notify_all();
  if (!own.changed.wait_until(own.mutex, deadline,
                              [&own]() KVTRIE_REQUIRES(own.mutex) { return !own.call || !own.broken.ok(); }))
    own.Note(RanksTimedOut());
  return own.broken;
}

void Communicator::Watch(Deadline deadline) {
  const MutexLock lock(shared_->mutex);
  shared_->watched = deadline;
  shared_->changed.notify_all();
}

void Communicator::Note(Status status) {
  const MutexLock lock(shared_->mutex);
  shared_->Note(std::move(status));
}

Status Communicator::status() const {
  const MutexLock lock(shared_->mutex);
  return shared_->broken;
}

}  // namespace kvtrie::cuda
