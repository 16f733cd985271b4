#include "kernels/cuda/launch/cublas_lt.h"

namespace kvtrie::cuda {

// If the process has neither, our runtime's release comes first, since the driver must support that one.
Result<SharedLibrary> OpenCublasLt() {
  constexpr const char* kOf12 = "libcublasLt.so.12";
  constexpr const char* kOf13 = "libcublasLt.so.13";
  return CUBLAS_VER_MAJOR == 12 ? SharedLibrary::Open({kOf12, kOf13}) : SharedLibrary::Open({kOf13, kOf12});
}

}  // namespace kvtrie::cuda
