// The few CUDA calls that tests make themselves. With them, a test is compiled once for the GPU and for its emulation.
#pragma once

#include <chrono>
#include <memory>

#include "common/base/bytes.h"

namespace kvtrie::test {

bool IsEmulated();
int GpuCount();

// The last one, so that a thread which has not chosen it has another where there are two.
inline int TestGpu() { return GpuCount() - 1; }

std::shared_ptr<uint8_t> AllocateOnGpu(size_t bytes, int ordinal = TestGpu());
std::shared_ptr<void> NewStream();

// These wait for the stream, and run in its order. Null is a GPU's default stream.
void CopyToGpu(ByteSpan from, void* to, void* stream = nullptr, int ordinal = TestGpu());
Bytes CopyFromGpu(const void* from, size_t bytes, void* stream = nullptr, int ordinal = TestGpu());

// These return at once.
void QueueDelay(void* stream, std::chrono::milliseconds delay);
void QueueCopy(void* stream, const void* from, void* to, size_t bytes);

// The second says whether the graph was still sound.
void BeginCapture(void* stream);
bool EndCapture(void* stream);

// As in the emulation, and only there.
int FailGpuCall(int number);
void FailPinnedCopies(bool fail);
size_t TakePeakGpuBytes();

}  // namespace kvtrie::test
