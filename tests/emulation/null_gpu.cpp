// The build renames the emulation's own versions of the calls that are defined here.
#include "tests/emulation/null_gpu.h"

#include <cublasLt.h>

#include <atomic>
#include <cstring>

#include "kernels/cuda/device/frames.h"
#include "kernels/cuda/launch/known_product.h"
#include "tests/emulation/ptx/grid.h"

namespace {

using kvtrie::cuda::Frame;
using kvtrie::cuda::Report;

std::atomic<uint32_t> payload_bytes = 0;

// A batch's reports are what its thread clears just after it has uploaded as many frames.
thread_local size_t uploaded_bytes = 0;
thread_local const void* reports = nullptr;

}  // namespace

namespace kvtrie::emulation {

void SetPayloadBytes(uint32_t bytes) { payload_bytes = bytes; }

bool AddPtx(const char* /*text*/) { return true; }

// NOLINTNEXTLINE(performance-unnecessary-value-param): as the emulation declares it.
cudaError_t Launch(const void* /*kernel*/, dim3 /*grid*/, dim3 /*block*/, std::vector<uint8_t> /*arguments*/,
                   cudaStream_t /*stream*/) {
  return cudaSuccess;
}

}  // namespace kvtrie::emulation

namespace kvtrie::cuda {

KnownProduct::KnownProduct() = default;

// NOLINTBEGIN(readability-convert-member-functions-to-static)
Product KnownProduct::Upload(Number number, Queue& /*queue*/) const {
  constexpr uint32_t kSize = 32;
  return {nullptr, kSize, kSize, {nullptr, number, kSize, kSize, kSize}, nullptr, kSize};
}

bool KnownProduct::IsAnswered(const Product& /*product*/, Queue& /*queue*/) const { return true; }
// NOLINTEND(readability-convert-member-functions-to-static)

}  // namespace kvtrie::cuda

extern "C" cudaError_t EmulatedHostAlloc(void** memory, size_t bytes, unsigned flags);

// The emulation's untouched pages are all the same few, which a checksum would find in the CPU's cache.
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned flags) {
  const cudaError_t error = EmulatedHostAlloc(memory, bytes, flags);
  if (error == cudaSuccess) std::memset(*memory, UINT8_MAX, bytes);
  return error;
}

cudaError_t cudaMemsetAsync(void* memory, int /*value*/, size_t bytes, cudaStream_t /*stream*/) {
  if (bytes * sizeof(Frame) == std::exchange(uploaded_bytes, 0) * sizeof(Report)) reports = memory;
  return cudaSuccess;
}

// All that the host reads of the kernels' results, but for payloads, says that they have succeeded.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t /*stream*/) {
  if (kind == cudaMemcpyHostToDevice) uploaded_bytes = bytes;
  if (kind != cudaMemcpyDeviceToHost || bytes == payload_bytes) return cudaSuccess;
  std::memset(to, 0, bytes);
  if (from == reports) std::fill_n(static_cast<Report*>(to), bytes / sizeof(Report), Report{payload_bytes});
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t /*event*/, cudaStream_t /*stream*/) { return cudaSuccess; }

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t /*operation*/, const void* /*alpha*/,
                              const void* /*a*/, cublasLtMatrixLayout_t /*a_layout*/, const void* /*b*/,
                              cublasLtMatrixLayout_t /*b_layout*/, const void* /*beta*/, const void* /*c*/,
                              cublasLtMatrixLayout_t /*c_layout*/, void* /*d*/, cublasLtMatrixLayout_t /*d_layout*/,
                              const cublasLtMatmulAlgo_t* /*algo*/, void* /*workspace*/, size_t /*workspace_bytes*/,
                              cudaStream_t /*stream*/) {
  return CUBLAS_STATUS_SUCCESS;
}
