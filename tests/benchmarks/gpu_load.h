#pragma once

#include <cublasLt.h>

#include <thread>

#include "common/base/dtype.h"
#include "tests/support/gpu_memory.h"
#include "tests/support/random.h"

namespace kvtrie::test {

// Stands for an engine's prefill: while it lasts, a stream of the default priority multiplies square bf16 matrices.
// A failure of the GPU ends the process.
class LoopingProduct {
 public:
  explicit LoopingProduct(size_t size)
      : size_(size), factors_(AllocateOnGpu(2 * size * size)), sums_(AllocateOnGpu(sizeof(float) * size * size)) {
    Random random(1);
    std::vector<uint16_t> values(size * size);
    for (uint16_t& value : values) value = FloatToBFloat16(random.Normal(1));
    CopyToGpu(BytesOf(std::span(values)), factors_.get());
    thread_ = std::jthread([this](const std::stop_token& stop) { Loop(stop); });
    running_.wait(false);
  }

 private:
  static constexpr size_t kWorkspaceBytes = size_t{32} << 20;
  static constexpr int kProductsBetweenWaits = 32;

  static void Require(bool holds) {
    if (!holds) throw std::runtime_error("the looping product has failed");
  }
  static void Succeed(cublasStatus_t status) { Require(status == CUBLAS_STATUS_SUCCESS); }

  void Loop(const std::stop_token& stop) {
    Require(cudaSetDevice(TestGpu()) == cudaSuccess);
    cublasLtHandle_t handle = nullptr;
    cublasLtMatmulDesc_t operation = nullptr;
    cublasLtMatrixLayout_t in = nullptr;
    cublasLtMatrixLayout_t out = nullptr;
    cublasLtMatmulPreference_t preference = nullptr;
    const cublasOperation_t transposed = CUBLAS_OP_T;
    Succeed(cublasLtCreate(&handle));
    Succeed(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    Succeed(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposed, sizeof(transposed)));
    Succeed(cublasLtMatrixLayoutCreate(&in, CUDA_R_16BF, size_, size_, static_cast<int64_t>(size_)));
    Succeed(cublasLtMatrixLayoutCreate(&out, CUDA_R_32F, size_, size_, static_cast<int64_t>(size_)));
    Succeed(cublasLtMatmulPreferenceCreate(&preference));
    Succeed(cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &kWorkspaceBytes,
                                                 sizeof(kWorkspaceBytes)));
    cublasLtMatmulHeuristicResult_t choice{};
    int choices = 0;
    Succeed(cublasLtMatmulAlgoGetHeuristic(handle, operation, in, in, out, out, preference, 1, &choice, &choices));
    Require(choices == 1);

    const float one = 1;
    const float zero = 0;
    auto* const stream = static_cast<cudaStream_t>(stream_.get());
    while (!stop.stop_requested()) {
      for (int count = 0; count < kProductsBetweenWaits; ++count) {
        Succeed(cublasLtMatmul(handle, operation, &one, factors_.get(), in, factors_.get(), in, &zero, sums_.get(), out,
                               sums_.get(), out, &choice.algo, workspace_.get(), kWorkspaceBytes, stream));
      }
      Require(cudaStreamSynchronize(stream) == cudaSuccess);
      running_ = true;
      running_.notify_one();
    }
    cublasLtMatmulPreferenceDestroy(preference);
    for (auto* const layout : {in, out}) cublasLtMatrixLayoutDestroy(layout);
    cublasLtMatmulDescDestroy(operation);
    cublasLtDestroy(handle);
  }

  const size_t size_;
  const std::shared_ptr<uint8_t> factors_;
  const std::shared_ptr<uint8_t> sums_;
  const std::shared_ptr<uint8_t> workspace_ = AllocateOnGpu(kWorkspaceBytes);
  const std::shared_ptr<void> stream_ = NewStream();
  std::atomic<bool> running_ = false;
  std::jthread thread_;  // Last, since it uses the rest.
};

}  // namespace kvtrie::test
