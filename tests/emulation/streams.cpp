// Two devices. Each stream is a thread, so that work really runs later than its call.
#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "kernels/cuda/runtime/context.h"
#include "tests/emulation/emulation.h"

namespace {

constexpr int kDevices = 2;

std::array<int, kDevices> contexts = {0, 1};
std::mutex kernels_mutex;
std::set<const void*> loaded_kernels;

thread_local int* current_context = nullptr;
thread_local int calls_until_failure = 0;

int CurrentDevice() { return current_context == nullptr ? 0 : *current_context; }
bool FailsAsPlanned() { return std::exchange(calls_until_failure, std::max(calls_until_failure - 1, 0)) == 1; }

}  // namespace

struct EmulatedStream {
  explicit EmulatedStream(int ordinal) : device(ordinal) {}

  void Push(std::function<void()> work) {
    const std::scoped_lock lock(mutex);
    if (!worker.joinable()) worker = std::jthread([this](const std::stop_token& stop) { Work(stop); });
    queue.push_back(std::move(work));
    changed.notify_all();
  }

  void Work(const std::stop_token& stop) {
    std::unique_lock lock(mutex);
    while (changed.wait(lock, stop, [this] { return !queue.empty(); })) {
      const std::function<void()>& work = queue.front();
      lock.unlock();
      work();
      lock.lock();
      queue.pop_front();
      if (queue.empty()) changed.notify_all();
    }
  }

  int device;
  std::mutex mutex;
  std::condition_variable_any changed;
  std::deque<std::function<void()>> queue;
  std::jthread worker;
};

struct EmulatedEvent {
  int device = CurrentDevice();
  std::shared_ptr<std::atomic<bool>> reached;
};

namespace {

EmulatedStream& OrDefault(cudaStream_t stream) {
  static std::array<EmulatedStream, kDevices> defaults = {EmulatedStream(0), EmulatedStream(1)};
  return stream != nullptr ? *stream : defaults.at(static_cast<size_t>(CurrentDevice()));
}

}  // namespace

namespace kvtrie::emulation {

int FailCall(int number) { return std::exchange(calls_until_failure, number); }

cudaError_t Enqueue(cudaStream_t stream, std::function<void()> work) {
  if (OrDefault(stream).device != CurrentDevice()) return cudaErrorInvalidResourceHandle;
  if (FailsAsPlanned()) return cudaErrorUnknown;
  OrDefault(stream).Push(std::move(work));
  return cudaSuccess;
}

bool IsLoaded(const void* kernel) {
  const std::scoped_lock lock(kernels_mutex);
  return loaded_kernels.contains(kernel);
}

}  // namespace kvtrie::emulation

void* kvtrie::cuda::CurrentContext() { return current_context; }
void kvtrie::cuda::SetCurrentContext(void* context) { current_context = static_cast<int*>(context); }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* /*attributes*/, const void* kernel) {
  if (FailsAsPlanned()) return cudaErrorUnknown;
  const std::scoped_lock lock(kernels_mutex);
  loaded_kernels.insert(kernel);
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  constexpr std::array kNames = {"no error",  "invalid argument", "out of memory", "invalid resource handle",
                                 "not ready", "planned failure"};
  return kNames.at(error);
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kDevices;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = CurrentDevice();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return cudaErrorInvalidValue;
  current_context = &contexts.at(static_cast<size_t>(device));
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  thread_local cudaStreamCaptureMode own = cudaStreamCaptureModeGlobal;
  std::swap(*mode, own);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  *stream = new EmulatedStream(CurrentDevice());
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  EmulatedStream& own = OrDefault(stream);
  std::unique_lock lock(own.mutex);
  own.changed.wait(lock, [&own] { return own.queue.empty(); });
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, void (*function)(void*), void* argument) {
  return kvtrie::emulation::Enqueue(stream, [=] { function(argument); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new EmulatedEvent;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (event->device != OrDefault(stream).device) return cudaErrorInvalidResourceHandle;
  event->reached = std::make_shared<std::atomic<bool>>();
  return kvtrie::emulation::Enqueue(stream, [reached = event->reached] { *reached = true; });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return !event->reached || *event->reached ? cudaSuccess : cudaErrorNotReady;
}
