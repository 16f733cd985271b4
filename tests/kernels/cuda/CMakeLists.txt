# The same tests run on the emulation, under CTest, and on a GPU, by kernels/check-on-gpu.
add_library(kvtrie_gpu_support OBJECT ../../support/cpu_collective.cpp ../../support/gpu_main.cpp)
target_link_libraries(kvtrie_gpu_support PUBLIC kvtrie_test_support)

add_library(gpu_tests OBJECT plain_test.cpp predictive_test.cpp runtime_test.cpp team_test.cpp)
target_compile_options(gpu_tests PRIVATE -O0)
target_link_libraries(gpu_tests PUBLIC kvtrie_test_support)

if(KVTRIE_EMULATE_CUDA)
  add_subdirectory(../../emulation emulation)
  add_subdirectory(faults)
  kvtrie_add_test(emulated_test SOURCES budgets_test.cpp launcher_test.cpp LIBRARIES gpu_tests kvtrie_gpu_support kvtrie_cuda_emulated LABEL ptx)
  target_compile_options(emulated_test PRIVATE -fsanitize=address)  # For the poison between pieces of scratch.

  add_executable(ptx_benchmark ../../benchmarks/ptx.cpp)
  target_compile_options(ptx_benchmark PRIVATE -O0)
  target_link_libraries(ptx_benchmark PRIVATE kvtrie_test_support kvtrie_cuda_emulated)

  add_executable(emulated_benchmark ../../benchmarks/gpu.cpp)
  target_compile_options(emulated_benchmark PRIVATE -O1 -fsanitize=address)
  target_link_libraries(emulated_benchmark PRIVATE kvtrie_test_support kvtrie_cuda_emulated)
  set_target_properties(emulated_benchmark PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endif()

if(TARGET kvtrie_cuda)
  add_test(NAME MachineCode.NoKernelTakesAHalfForAnInteger
    COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/check-machine-code" $<TARGET_OBJECTS:kvtrie_cuda_kernels>)
  set_tests_properties(MachineCode.NoKernelTakesAHalfForAnInteger PROPERTIES LABELS cuda TIMEOUT 600)

  kvtrie_add_test(cuda_libraries_test SOURCES libraries_test.cpp LIBRARIES kvtrie_cuda_static LABEL cuda)

  add_library(kvtrie_gpu_memory OBJECT ../../support/gpu_memory.cpp)
  target_link_libraries(kvtrie_gpu_memory PUBLIC kvtrie_base CUDA::cudart_static)

  add_executable(gpu_test launcher_test.cpp real_shapes_test.cpp)
  target_compile_options(gpu_test PRIVATE -O0)
  target_link_libraries(gpu_test PRIVATE gpu_tests kvtrie_gpu_support kvtrie_gpu_memory kvtrie_cuda_static)

  add_executable(gpu_benchmark ../../benchmarks/gpu.cpp)
  target_compile_options(gpu_benchmark PRIVATE -O1)
  target_link_libraries(gpu_benchmark PRIVATE kvtrie_test_support kvtrie_gpu_memory kvtrie_cuda_static)
endif()
