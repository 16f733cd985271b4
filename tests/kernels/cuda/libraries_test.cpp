// The real cuBLASLt and NCCL, as far as they work without a GPU. LD_PRELOAD chooses other releases than the toolkit's.
#include <link.h>

#include "kernels/cuda/launch/cublas_lt.h"
#include "tests/support/checks.h"

#ifdef KVTRIE_HAVE_NCCL
#include "kernels/cuda/runtime/nccl_communicator.h"
#endif

namespace kvtrie::test {
namespace {

size_t LoadedCopies(std::string_view name) {
  link_map* first = nullptr;
  dlinfo(dlopen(nullptr, RTLD_LAZY), RTLD_DI_LINKMAP, static_cast<void*>(&first));
  size_t copies = 0;
  for (const link_map* file = first; file != nullptr; file = file->l_next)
    copies += std::string_view(file->l_name).find(name) != std::string_view::npos ? 1 : 0;
  return copies;
}

TEST(CudaLibraries, OneCublasLtHasEveryFunctionAndTakesOurAttributes) {
  const cuda::CublasLt api = {Must(cuda::OpenCublasLt())};
  Must(api.library.status());
  EXPECT_EQ(LoadedCopies("libcublasLt.so"), 1);
  cublasLtMatmulPreference_t preference = nullptr;
  ASSERT_EQ(api.create_preference(&preference), CUBLAS_STATUS_SUCCESS);
  const uint32_t mask = CUBLASLT_REDUCTION_SCHEME_NONE;
  EXPECT_EQ(api.set_preference(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &mask, sizeof(mask)),
            CUBLAS_STATUS_SUCCESS);
  api.destroy_preference(preference);
}

#ifdef KVTRIE_HAVE_NCCL
TEST(CudaLibraries, OneNcclHasEveryFunction) {
  Must(cuda::Nccl::Open());
  EXPECT_EQ(LoadedCopies("libnccl.so"), 1);
}
#endif

}  // namespace
}  // namespace kvtrie::test
