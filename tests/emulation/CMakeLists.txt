# CUDA on the CPU, for tests alone.
if(KVTRIE_HAVE_CUDA)
  set(nvcc "${CUDAToolkit_NVCC_EXECUTABLE}")
  set(toolkit "${CUDAToolkit_BIN_DIR}/..")
else()  # Clang's headers for CUDA include one of cuRAND's.
  set(tools "${KVTRIE_ROOT}/.tools/nvcc")
  execute_process(COMMAND "${KVTRIE_ROOT}/scripts/install-tool" "${tools}" cuda-nvcc-impl=13.0 libcurand-dev
                  COMMAND_ERROR_IS_FATAL ANY)
  set(nvcc "${tools}/bin/nvcc")
  file(GLOB toolkit "${tools}/targets/*")
endif()
file(WRITE "${CMAKE_BINARY_DIR}/cuda-path" "${toolkit}")  # For scripts/lint.

# An object library with nvcc's PTX for an H100.
function(add_ptx name source)
  add_custom_command(OUTPUT ${name}.cpp DEPENDS "${source}" ptx/embed.cmake DEPFILE ${name}.d VERBATIM
    COMMAND "${nvcc}" -std=c++20 -O3 -DNDEBUG --expt-relaxed-constexpr --diag-suppress=554 -arch=sm_90
            "-I${KVTRIE_ROOT}" -MD -MF ${name}.d -MT ${name}.cpp -ptx "${source}" -o ${name}.ptx
    COMMAND "${CMAKE_COMMAND}" -DPTX=${name}.ptx -DOUT=${name}.cpp -P "${CMAKE_CURRENT_SOURCE_DIR}/ptx/embed.cmake")
  add_library(${name} OBJECT "${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp")
  target_include_directories(${name} PRIVATE "${KVTRIE_ROOT}")
  set_target_properties(${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF UNITY_BUILD OFF)
endfunction()
add_ptx(kvtrie_emulated_kernels "${KVTRIE_ROOT}/kernels/cuda/device/all.cu")
add_ptx(planted_bugs "${CMAKE_CURRENT_SOURCE_DIR}/planted_bugs.cu")

add_library(kvtrie_emulation OBJECT blas.cpp memory.cpp streams.cpp
  ptx/accesses.cpp ptx/arithmetic.cpp ptx/conversions.cpp ptx/exchanges.cpp ptx/grid.cpp ptx/program.cpp)
target_include_directories(kvtrie_emulation PUBLIC include)
target_link_libraries(kvtrie_emulation PUBLIC kvtrie_base)
target_compile_options(kvtrie_emulation PRIVATE -fno-sanitize=all -fno-strict-aliasing -fno-math-errno)
set_source_files_properties(ptx/accesses.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS "-O2;-fsanitize=address")
set_source_files_properties(ptx/arithmetic.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "-O2;-ffp-contract=off;$<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},x86_64>:-march=x86-64-v3>")

# What libkvtrie_cuda.so is on a GPU. A client that asks for that name gets the one that is loaded.
add_library(kvtrie_cuda_emulated SHARED ${KVTRIE_CUDA_HOST_SOURCES} ../support/gpu_memory.cpp)
target_link_libraries(kvtrie_cuda_emulated PRIVATE kvtrie_emulated_kernels kvtrie_emulation kvtrie_kernels Threads::Threads)
target_include_directories(kvtrie_cuda_emulated PUBLIC include)
target_compile_definitions(kvtrie_cuda_emulated PRIVATE KVTRIE_VERSION="${kvtrie_VERSION}" KVTRIE_EMULATED)
target_compile_options(kvtrie_cuda_emulated PRIVATE -O1 -g1 -fsanitize=address -fno-sanitize-recover=all)
target_link_options(kvtrie_cuda_emulated PUBLIC -fsanitize=address)
set_target_properties(kvtrie_cuda_emulated PROPERTIES UNITY_BUILD_BATCH_SIZE 0 OUTPUT_NAME kvtrie_cuda)
set_target_properties(kvtrie_emulation kvtrie_cuda_emulated PROPERTIES CXX_VISIBILITY_PRESET default)
if(KVTRIE_HAVE_CUDA)  # clang-tidy then sees these sources in the real library.
  set_target_properties(kvtrie_cuda_emulated PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endif()

kvtrie_add_test(emulation_test SOURCES emulation_test.cpp LIBRARIES planted_bugs kvtrie_cuda_emulated kvtrie_base LABEL ptx)
target_compile_options(emulation_test PRIVATE -fsanitize=address -fno-sanitize-recover=all)
