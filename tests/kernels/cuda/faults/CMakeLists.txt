# What only the emulation can show: a cuBLASLt that refuses or miscalculates, a GPU that is full, an NCCL that hangs.
add_library(mock_nccl SHARED mock/nccl.cpp)
target_include_directories(mock_nccl PUBLIC mock)
target_link_libraries(mock_nccl PUBLIC kvtrie_cuda_emulated kvtrie_base)
set_target_properties(mock_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2 CXX_VISIBILITY_PRESET default)

add_library(nccl_over_mock OBJECT
  "${KVTRIE_ROOT}/kernels/cuda/runtime/nccl_collective.cpp" "${KVTRIE_ROOT}/kernels/cuda/runtime/nccl_communicator.cpp")
target_link_libraries(nccl_over_mock PUBLIC mock_nccl)
target_compile_options(nccl_over_mock PRIVATE -O1 -fsanitize=address)

kvtrie_add_test(gpu_faults_test SOURCES multiplier_test.cpp nccl_test.cpp resources_test.cpp
  LIBRARIES nccl_over_mock kvtrie_test_support LABEL cuda)
target_compile_options(gpu_faults_test PRIVATE -fsanitize=address)
