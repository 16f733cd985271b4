// What the parts of the emulation share, and what tests can make it do.
#pragma once

#include <cuda_runtime.h>

#include <array>

namespace kvtrie::emulation {

// It fails unless the stream is of the thread's current device, and if FailCall has planned so.
cudaError_t Enqueue(cudaStream_t stream, std::function<void()> work);

bool IsOnCurrentDevice(const void* pointer);

// Keeps the error for cudaGetLastError, and returns it.
cudaError_t Failure(cudaError_t error);

// Of this thread's next calls that queue work or load a kernel, this one fails, counting from one. Zero for none. It
// returns how many were still to go of the last plan.
int FailCall(int number);

// While it is set, every copy from or to pinned memory fails, on any thread.
void FailPinnedCopies(bool fail);

// The driver then tells of these bytes of an allocation that they are only reserved.
void Unmap(const void* allocation, size_t begin, size_t end);

// The bytes that cudaMalloc can still give, on either device. It returns how many there were.
size_t SetFreeDeviceBytes(size_t bytes);

// The arrays are by kind of number: int8, fp16 and bf16.
struct BlasCounts {
  std::array<uint64_t, 3> calls{};
  std::array<uint64_t, 3> multiply_adds{};
  uint64_t heuristics = 0;
  uint64_t kernel_loads = 0;
};

// What cuBLASLt has been asked to do since the last call, on any thread.
BlasCounts TakeBlasCounts();

enum class BlasFault : uint8_t { kNone, kRefuses, kMiscalculates };
void SetBlasFault(size_t number, BlasFault fault);

// The most device memory that was allocated at once since the last call, above what there was then.
size_t TakePeakDeviceBytes();

}  // namespace kvtrie::emulation
