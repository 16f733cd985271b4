#pragma once

#include <cublasLt.h>

#include "kernels/cuda/launch/shared_library.h"

namespace kvtrie::cuda {

// That of CUDA 12 or 13, whichever the process has loaded.
Result<SharedLibrary> OpenCublasLt();

// The two releases declare these alike. Their descriptors differ in size, so only the library allocates them.
struct CublasLt {
  SharedLibrary library;
  KVTRIE_IMPORT(status_string, cublasLtGetStatusString);
  KVTRIE_IMPORT(create, cublasLtCreate);
  KVTRIE_IMPORT(destroy, cublasLtDestroy);
  KVTRIE_IMPORT(create_operation, cublasLtMatmulDescCreate);
  KVTRIE_IMPORT(set_operation, cublasLtMatmulDescSetAttribute);
  KVTRIE_IMPORT(destroy_operation, cublasLtMatmulDescDestroy);
  KVTRIE_IMPORT(create_layout, cublasLtMatrixLayoutCreate);
  KVTRIE_IMPORT(destroy_layout, cublasLtMatrixLayoutDestroy);
  KVTRIE_IMPORT(create_preference, cublasLtMatmulPreferenceCreate);
  KVTRIE_IMPORT(set_preference, cublasLtMatmulPreferenceSetAttribute);
  KVTRIE_IMPORT(destroy_preference, cublasLtMatmulPreferenceDestroy);
  KVTRIE_IMPORT(heuristic, cublasLtMatmulAlgoGetHeuristic);
  KVTRIE_IMPORT(check, cublasLtMatmulAlgoCheck);
  KVTRIE_IMPORT(multiply, cublasLtMatmul);
};

}  // namespace kvtrie::cuda
