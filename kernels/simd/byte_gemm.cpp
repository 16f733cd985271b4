#include "kernels/simd/byte_gemm.h"

#include <dnnl.h>
#include <omp.h>

#include <new>

namespace kvtrie::simd {

void MultiplyBytes(MatrixView<const uint8_t> left, MatrixView<const int8_t> right, const int32_t* offsets,
                   MatrixView<int32_t> out) {
  // The limit belongs to this thread, which may be one of PyTorch's, so it is put back afterwards.
  const int threads = omp_get_max_threads();
  omp_set_num_threads(1);
  const auto dim = [](size_t size) { return static_cast<dnnl_dim_t>(size); };

  const dnnl_status_t status =
      dnnl_gemm_u8s8s32('N', 'N', 'R', dim(left.rows), dim(right.columns), dim(left.columns), 1, left.data,
                        dim(left.stride), 0, right.data, dim(right.stride), 0, 0, out.data, dim(out.stride), offsets);
  omp_set_num_threads(threads);
  // With valid shapes, it fails only for want of memory.
  if (status != dnnl_success) throw std::bad_alloc();
}

}  // namespace kvtrie::simd
