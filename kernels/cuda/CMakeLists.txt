set(host_sources
  launch/bands.cpp
  launch/frame_tables.cpp
  launch/known_product.cpp
  launch/multiplier.cpp
  launch/plain.cpp
  launch/preload.cpp
  launch/queue.cpp
  launch/span_decoder.cpp
  launch/span_encoder.cpp
  launch/span_weights.cpp
  runtime/aborts.cpp
  runtime/decoding.cpp
  runtime/encoding.cpp
  runtime/fence.cpp
  runtime/fetch_memory.cpp
  runtime/frame_pool.cpp
  runtime/gpu.cpp
  runtime/gpu_team.cpp
  runtime/lane.cpp
  runtime/library.cpp
  runtime/memory.cpp
  runtime/registered_rings.cpp
  runtime/resources.cpp
  runtime/staging.cpp
  runtime/view_check.cpp
  runtime/device_profiles.cpp)
list(TRANSFORM host_sources PREPEND "${CMAKE_CURRENT_SOURCE_DIR}/")
set(KVTRIE_CUDA_HOST_SOURCES ${host_sources} PARENT_SCOPE)
if(NOT KVTRIE_HAVE_CUDA)
  return()
endif()

add_library(kvtrie_cuda_kernels OBJECT device/all.cu)
target_include_directories(kvtrie_cuda_kernels PRIVATE "${KVTRIE_ROOT}")
# Warning 554 is for MatrixView's conversion to itself. With KVTRIE_WERROR, a spilled register fails the build.
target_compile_options(kvtrie_cuda_kernels PRIVATE
  --expt-relaxed-constexpr -lineinfo --threads=0 --diag-suppress=554 -Xcompiler=-fvisibility=hidden
  -Xptxas=--warn-on-spills,--warn-on-local-memory-usage
  $<$<BOOL:${KVTRIE_WERROR}>:--Werror=all-warnings -Xptxas=--warning-as-error>)
set_target_properties(kvtrie_cuda_kernels PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

add_library(kvtrie_cuda_static STATIC ${host_sources} launch/cublas_lt.cpp runtime/context.cpp
  $<TARGET_OBJECTS:kvtrie_cuda_kernels>)
target_link_libraries(kvtrie_cuda_static PUBLIC kvtrie_kernels CUDA::cudart_static Threads::Threads ${CMAKE_DL_LIBS})
# Where cuBLASLt and NCCL are opened from, if the process has not loaded its own.
target_link_options(kvtrie_cuda_static INTERFACE "LINKER:-rpath,${CUDAToolkit_LIBRARY_DIR}")
target_compile_definitions(kvtrie_cuda_static PRIVATE KVTRIE_VERSION="${kvtrie_VERSION}")
target_compile_options(kvtrie_cuda_static PRIVATE -O2)
set_target_properties(kvtrie_cuda_static PROPERTIES UNITY_BUILD_BATCH_SIZE 0)

find_path(KVTRIE_NCCL_HEADERS nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(KVTRIE_NCCL_HEADERS)
  target_sources(kvtrie_cuda_static PRIVATE runtime/nccl_collective.cpp runtime/nccl_communicator.cpp)
  target_compile_definitions(kvtrie_cuda_static PUBLIC KVTRIE_HAVE_NCCL)
  target_include_directories(kvtrie_cuda_static SYSTEM PUBLIC "${KVTRIE_NCCL_HEADERS}")
else()
  message(WARNING "nccl.h is missing: tensor-parallel ranks will not be able to form a team")
endif()

# Clients load it when they first meet KV on a GPU.
add_library(kvtrie_cuda MODULE exports.map)
target_link_libraries(kvtrie_cuda PRIVATE kvtrie_cuda_static)
target_link_options(kvtrie_cuda PRIVATE
  "LINKER:--undefined=KvtrieGpuLibrary,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
set_target_properties(kvtrie_cuda PROPERTIES LINKER_LANGUAGE CXX INSTALL_RPATH_USE_LINK_PATH ON)
