#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "common/base/mutex.h"
#include "kernels/cuda/launch/cublas_lt.h"
#include "kernels/cuda/launch/known_product.h"

namespace kvtrie::cuda {

// cuBLASLt on one GPU. It uses only algorithms that have given a known answer there, so no product asks the heuristic
// or loads a kernel, which can wait for all of the engine's work. Any thread may call, with that GPU current.
class Multiplier {
 public:
  // All that hold one for the current GPU share it. It does not open cuBLASLt yet.
  static std::shared_ptr<Multiplier> Shared();

  Multiplier() = default;
  Multiplier(const Multiplier&) = delete;
  Multiplier& operator=(const Multiplier&) = delete;
  ~Multiplier();

  // The first time, it chooses and tries the algorithms, and leaves the queue finished. If cuBLASLt is missing, refuses
  // a kind of product or gets one wrong, it fails with kExhausted, and does so at once for a minute, since
  // memory may have been short. A wrong answer counts for good.
  Status Prepare(Queue& queue);

  // It fails with kExhausted unless Prepare has succeeded, and one of its algorithms takes the product.
  Status Multiply(const Product& product, std::span<uint8_t> workspace, cudaStream_t stream) const;

 private:
  class Call;

  struct Algorithms {
    std::vector<cublasLtMatmulAlgo_t> tried;
    std::vector<size_t> by_class;  // Which of them comes first, for each class of sizes.
  };

  Status Start();
  Status Choose(Number number, const KnownProduct& known, Queue& queue);

  Mutex mutex_;
  Status refusal_ KVTRIE_GUARDED_BY(mutex_);
  Deadline retry_at_ KVTRIE_GUARDED_BY(mutex_);
  std::atomic<bool> is_prepared_ = false;

  // These do not change once it is prepared.
  std::unique_ptr<const CublasLt> api_;
  cublasLtHandle_t handle_ = nullptr;
  std::array<Algorithms, 3> by_number_;
};

}  // namespace kvtrie::cuda
