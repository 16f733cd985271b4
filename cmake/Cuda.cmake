# Finds a CUDA toolkit, and sets KVTRIE_HAVE_CUDA.
option(KVTRIE_CUDA "Build the CUDA kernels if there is a toolkit" ON)
option(KVTRIE_EMULATE_CUDA "Also test their PTX on the CPU, with nvcc from conda-forge if there is no toolkit" ON)

set(KVTRIE_HAVE_CUDA OFF)
if(KVTRIE_CUDA)
  find_package(CUDAToolkit 12.8 QUIET)  # The first that knows sm_100.
endif()
if(KVTRIE_CUDA AND CUDAToolkit_FOUND AND TARGET CUDA::cublasLt)
  set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}" CACHE FILEPATH "")
  if(NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES "80-real;90-real;100" CACHE STRING "Machine code for each, and PTX for the last")
  endif()
  enable_language(CUDA)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_EXTENSIONS OFF)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # CMake knows it only from 3.25.2 on.
  set(KVTRIE_HAVE_CUDA ON)
else()
  message(STATUS "Without a CUDA toolkit of release 12.8 or later, kvtrie takes only KV in the host's memory")
endif()
