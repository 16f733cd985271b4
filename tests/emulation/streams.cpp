// Two devices. Each stream is a thread, so that work really runs later than its call.
#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "kernels/cuda/runtime/context.h"
#include "tests/emulation/emulation.h"

namespace {

using kvtrie::emulation::Failure;

constexpr int kDevices = 2;
constexpr int kGreatestPriority = -5;

std::array<int, kDevices> contexts = {0, 1};
std::mutex kernels_mutex;
std::set<const void*> loaded_kernels;
std::mutex streams_mutex;
std::set<cudaStream_t> streams;

thread_local int* current_context = nullptr;
thread_local cudaError_t last_error = cudaSuccess;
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

  // A call that a capture forbids also spoils it.
  bool SpoilsCapture() {
    if (capture == cudaStreamCaptureStatusNone) return false;
    capture = cudaStreamCaptureStatusInvalidated;
    return true;
  }

  int device;
  int priority = 0;
  bool is_blocking = false;
  std::atomic<cudaStreamCaptureStatus> capture = cudaStreamCaptureStatusNone;
  std::mutex mutex;
  std::condition_variable_any changed;
  std::deque<std::function<void()>> queue;
  std::jthread worker;
};

struct EmulatedEvent {
  int device = CurrentDevice();
  std::shared_ptr<std::atomic<bool>> reached;
  cudaStream_t capturing = nullptr;
};

namespace {

// The legacy stream waits for blocking streams, so it cannot be used while one of them captures.
std::atomic<cudaStream_t> blocking_capture = nullptr;

EmulatedStream& OrDefault(cudaStream_t stream) {
  static std::array<EmulatedStream, kDevices> defaults = {EmulatedStream(0), EmulatedStream(1)};
  return stream != nullptr ? *stream : defaults.at(static_cast<size_t>(CurrentDevice()));
}

}  // namespace

namespace kvtrie::emulation {

cudaError_t Failure(cudaError_t error) { return last_error = error; }

int FailCall(int number) { return std::exchange(calls_until_failure, number); }

cudaError_t Enqueue(cudaStream_t stream, std::function<void()> work) {
  if (OrDefault(stream).device != CurrentDevice()) return Failure(cudaErrorInvalidResourceHandle);
  if (FailsAsPlanned()) return Failure(cudaErrorUnknown);
  if (EmulatedStream* const other = blocking_capture; stream == nullptr && other != nullptr && other->SpoilsCapture())
    return Failure(cudaErrorStreamCaptureImplicit);
  if (OrDefault(stream).capture == cudaStreamCaptureStatusNone) OrDefault(stream).Push(std::move(work));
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
  constexpr std::array kNames = {"no error",
                                 "invalid argument",
                                 "out of memory",
                                 "invalid resource handle",
                                 "not ready",
                                 "planned failure",
                                 "already registered",
                                 "not registered",
                                 "not permitted while capturing",
                                 "the capture is spoilt",
                                 "the legacy stream would depend on a capture",
                                 "the event is of a capture"};
  return kNames.at(error);
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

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

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = kGreatestPriority;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  *stream = new EmulatedStream(CurrentDevice());
  (*stream)->priority = std::clamp(priority, kGreatestPriority, 0);
  (*stream)->is_blocking = flags != cudaStreamNonBlocking;
  const std::scoped_lock lock(streams_mutex);
  streams.insert(*stream);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = OrDefault(stream).priority;
  return cudaSuccess;
}

// What a capture is given never runs, and its graph is null.
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  if (stream == nullptr || stream->SpoilsCapture()) return Failure(cudaErrorStreamCaptureUnsupported);
  stream->capture = cudaStreamCaptureStatusActive;
  if (stream->is_blocking) blocking_capture = stream;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = nullptr;
  if (stream->is_blocking) blocking_capture = nullptr;
  const bool is_sound = stream->capture.exchange(cudaStreamCaptureStatusNone) == cudaStreamCaptureStatusActive;
  return is_sound ? cudaSuccess : Failure(cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  if (stream == nullptr && blocking_capture != nullptr) return Failure(cudaErrorStreamCaptureImplicit);
  *status = OrDefault(stream).capture;
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t /*graph*/) { return cudaSuccess; }

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  EmulatedStream& own = OrDefault(stream);
  if (own.SpoilsCapture()) return Failure(cudaErrorStreamCaptureUnsupported);
  const std::scoped_lock lock(own.mutex);
  return own.queue.empty() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  {
    const std::scoped_lock lock(streams_mutex);
    streams.erase(stream);
  }
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  std::vector<std::future<void>> ends;
  std::unique_lock lock(streams_mutex);
  std::set<cudaStream_t> all = streams;
  all.insert(&OrDefault(nullptr));
  for (EmulatedStream* stream : all) {
    if (stream->device != CurrentDevice()) continue;
    if (stream->SpoilsCapture()) return Failure(cudaErrorStreamCaptureUnsupported);
    const auto end = std::make_shared<std::promise<void>>();
    ends.push_back(end->get_future());
    stream->Push([end] { end->set_value(); });
  }
  lock.unlock();
  for (const std::future<void>& end : ends) end.wait();
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  EmulatedStream& own = OrDefault(stream);
  if (own.SpoilsCapture()) return Failure(cudaErrorStreamCaptureUnsupported);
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
  if (event->device != OrDefault(stream).device) return Failure(cudaErrorInvalidResourceHandle);
  const auto reached = std::make_shared<std::atomic<bool>>();
  const cudaError_t error = kvtrie::emulation::Enqueue(stream, [reached] {
    *reached = true;
    reached->notify_all();
  });
  if (error != cudaSuccess) return error;
  event->reached = reached;
  event->capturing = OrDefault(stream).capture == cudaStreamCaptureStatusNone ? nullptr : stream;
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (event->capturing == nullptr) return !event->reached || *event->reached ? cudaSuccess : cudaErrorNotReady;
  event->capturing->SpoilsCapture();
  return Failure(cudaErrorCapturedEvent);
}
