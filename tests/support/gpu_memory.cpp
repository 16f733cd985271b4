#include "tests/support/gpu_memory.h"

#include <cuda_runtime.h>

#include <stdexcept>
#include <thread>

#ifdef KVTRIE_EMULATED
#include "tests/emulation/emulation.h"
#endif

namespace kvtrie::test {
namespace {

void Succeed(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

class OnDevice {
 public:
  explicit OnDevice(int ordinal) {
    Succeed(cudaGetDevice(&previous_));
    Succeed(cudaSetDevice(ordinal));
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() { cudaSetDevice(previous_); }

 private:
  int previous_ = 0;
};

void CopyAndWait(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, void* stream, int ordinal) {
  const OnDevice scope(ordinal);
  const int planned = FailGpuCall(0);
  if (bytes > 0) Succeed(cudaMemcpyAsync(to, from, bytes, kind, static_cast<cudaStream_t>(stream)));
  Succeed(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)));
  FailGpuCall(planned);
}

}  // namespace

#ifdef KVTRIE_EMULATED
bool IsEmulated() { return true; }
int FailGpuCall(int number) { return emulation::FailCall(number); }
void FailPinnedCopies(bool fail) { emulation::FailPinnedCopies(fail); }
size_t TakePeakGpuBytes() { return emulation::TakePeakDeviceBytes(); }
#else
bool IsEmulated() { return false; }
int FailGpuCall(int /*number*/) { return 0; }
void FailPinnedCopies(bool /*fail*/) {}
size_t TakePeakGpuBytes() { return 0; }
#endif

int GpuCount() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

std::shared_ptr<uint8_t> AllocateOnGpu(size_t bytes, int ordinal) {
  const OnDevice scope(ordinal);
  void* memory = nullptr;
  Succeed(cudaMalloc(&memory, std::max<size_t>(bytes, 1)));
  return {static_cast<uint8_t*>(memory), cudaFree};
}

std::shared_ptr<void> NewStream() {
  const OnDevice scope(TestGpu());
  cudaStream_t stream = nullptr;
  Succeed(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, [](cudaStream_t own) {
            cudaStreamSynchronize(own);
            cudaStreamDestroy(own);
          }};
}

void CopyToGpu(ByteSpan from, void* to, void* stream, int ordinal) {
  CopyAndWait(to, from.data(), from.size(), cudaMemcpyHostToDevice, stream, ordinal);
}

Bytes CopyFromGpu(const void* from, size_t bytes, void* stream, int ordinal) {
  Bytes copy(bytes);
  CopyAndWait(copy.data(), from, bytes, cudaMemcpyDeviceToHost, stream, ordinal);
  return copy;
}

void QueueDelay(void* stream, std::chrono::milliseconds delay) {
  using std::chrono::milliseconds;
  const OnDevice scope(TestGpu());
  const auto sleep = [](void* length) {
    std::this_thread::sleep_for(*std::unique_ptr<milliseconds>(static_cast<milliseconds*>(length)));
  };
  Succeed(cudaLaunchHostFunc(static_cast<cudaStream_t>(stream), sleep, new milliseconds(delay)));
}

void BeginCapture(void* stream) {
  const OnDevice scope(TestGpu());
  Succeed(cudaStreamBeginCapture(static_cast<cudaStream_t>(stream), cudaStreamCaptureModeGlobal));
}

bool EndCapture(void* stream) {
  const OnDevice scope(TestGpu());
  cudaGraph_t graph = nullptr;
  return cudaStreamEndCapture(static_cast<cudaStream_t>(stream), &graph) == cudaSuccess &&
         cudaGraphDestroy(graph) == cudaSuccess;
}

void QueueCopy(void* stream, const void* from, void* to, size_t bytes) {
  const OnDevice scope(TestGpu());
  if (bytes > 0) Succeed(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, static_cast<cudaStream_t>(stream)));
}

}  // namespace kvtrie::test
