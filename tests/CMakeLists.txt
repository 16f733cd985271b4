# tests/kernels is added by kernels/, which builds alone.
find_package(nlohmann_json CONFIG REQUIRED)
find_package(RocksDB CONFIG REQUIRED)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 17)

add_subdirectory(fuzz)
add_subdirectory(packages)
add_subdirectory(stress)

kvtrie_add_test(service_test
  SOURCES
    client/exact_test.cpp
    client/faults_test.cpp
    client/hand_off_test.cpp
    client/hand_off_room_test.cpp
    client/keeping_test.cpp
    client/layerwise_test.cpp
    client/links_test.cpp
    client/lossy_test.cpp
    client/near_test.cpp
    client/objects_test.cpp
    client/pages_test.cpp
    client/profiles_test.cpp
    client/publishing_test.cpp
    client/ranks_test.cpp
    client/scales_test.cpp
    client/state_test.cpp
    client/turbo_test.cpp
    cluster/changes_test.cpp
    cluster/failures_test.cpp
    cluster/sharding_test.cpp
    common/async_test.cpp
    common/frame_test.cpp
    common/keys_test.cpp
    common/placement_test.cpp
    common/printable_test.cpp
    common/split_table_test.cpp
    golden/golden_test.cpp
    golden/write_golden.cpp
    services/capacity_test.cpp
    services/erasure_test.cpp
    services/limits_test.cpp
    services/rpc_test.cpp
    services/storage_test.cpp
    support/cluster.cpp
    support/etcd.cpp
    support/proxy.cpp
    support/rig.cpp
    toy_codec/toy_codec.cpp
    toy_codec/toy_codec_test.cpp
  LIBRARIES kvtrie_client kvtrie_services kvtrie_test_support nlohmann_json::nlohmann_json)
target_compile_definitions(service_test PRIVATE KVTRIE_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}"
                                                KVTRIE_PROGRAM="$<TARGET_FILE:kvtrie>")
add_dependencies(service_test kvtrie)

# The parts of a node, with no client.
kvtrie_add_test(node_test
  SOURCES
    services/disk_test.cpp
    services/drives_test.cpp
    services/eviction_test.cpp
    services/index_test.cpp
    services/concurrency_test.cpp
    services/loading_test.cpp
    services/migration_test.cpp
    services/passing_errors_test.cpp
    services/recovery_test.cpp
    services/replay_test.cpp
    services/tiers_test.cpp
    support/damage.cpp
    support/workloads.cpp
  LIBRARIES kvtrie_services RocksDB::rocksdb-shared)
target_compile_definitions(node_test PRIVATE KVTRIE_PROGRAM="$<TARGET_FILE:kvtrie>")
add_dependencies(node_test kvtrie)

# A program of its own, since nss_wrapper replaces its getaddrinfo.
find_library(NSS_WRAPPER_LIBRARY nss_wrapper REQUIRED)
kvtrie_add_test(membership_test
  SOURCES services/membership_test.cpp support/etcd.cpp
  LIBRARIES "${NSS_WRAPPER_LIBRARY}" kvtrie_etcd_proto kvtrie_services)
target_link_options(membership_test PRIVATE LINKER:--no-as-needed)  # It comes before the libraries that call it.

# A program of its own, so that it can be built with sanitizers without the codecs.
kvtrie_add_test(transport_test SOURCES client/transport_test.cpp services/access_test.cpp LIBRARIES kvtrie_services)
target_compile_definitions(transport_test PRIVATE KVTRIE_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}"
                                                  KVTRIE_PROGRAM="$<TARGET_FILE:kvtrie>")
add_dependencies(transport_test kvtrie)

set(watch_copies LINKER:--wrap=memcpy,--wrap=memmove,--wrap=KvtrieCopyPastCache)
if(NOT KVTRIE_SANITIZE)  # A sanitizer has a memcpy of its own.
  kvtrie_add_test(copies_test SOURCES client/copies_test.cpp support/copy_watch.cpp support/rig.cpp
    LIBRARIES kvtrie_client kvtrie_services kvtrie_test_support nlohmann_json::nlohmann_json)
  target_compile_definitions(copies_test PRIVATE KVTRIE_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
  target_link_options(copies_test PRIVATE ${watch_copies})
  set_source_files_properties(support/copy_watch.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()

# Clients with their KV on the emulated GPU, and on a real one.
add_library(gpu_client_tests OBJECT client/gpu_ranks_test.cpp client/gpu_test.cpp support/rig.cpp)
target_compile_options(gpu_client_tests PRIVATE -O0)
target_link_libraries(gpu_client_tests PUBLIC kvtrie_client kvtrie_services kvtrie_test_support nlohmann_json::nlohmann_json)
if(KVTRIE_EMULATE_CUDA)
  kvtrie_add_test(emulated_client_test LIBRARIES gpu_client_tests kvtrie_gpu_support kvtrie_cuda_emulated LABEL ptx)
endif()
if(TARGET kvtrie_cuda)
  add_executable(gpu_client_test)
  target_link_libraries(gpu_client_test PRIVATE gpu_client_tests kvtrie_gpu_support kvtrie_gpu_memory)
  set_target_properties(gpu_client_test PROPERTIES BUILD_RPATH "$<TARGET_FILE_DIR:kvtrie_cuda>")
  add_dependencies(gpu_client_test kvtrie_cuda)

  add_executable(gpu_node_benchmark benchmarks/gpu_node.cpp)
  target_compile_options(gpu_node_benchmark PRIVATE -O1)
  target_compile_definitions(gpu_node_benchmark PRIVATE KVTRIE_PROGRAM="kvtrie")
  target_link_libraries(gpu_node_benchmark PRIVATE kvtrie_client kvtrie_test_support kvtrie_gpu_memory CUDA::cublasLt nlohmann_json::nlohmann_json)
  set_target_properties(gpu_node_benchmark PROPERTIES BUILD_RPATH "$<TARGET_FILE_DIR:kvtrie_cuda>")
endif()

if(KVTRIE_SANITIZE STREQUAL thread)
  add_library(grpc_order MODULE support/grpc_order.cpp)
  target_compile_options(grpc_order PRIVATE -fno-sanitize=thread -fvisibility=default)
endif()

add_executable(storage_benchmark EXCLUDE_FROM_ALL benchmarks/storage.cpp)
target_link_libraries(storage_benchmark PRIVATE kvtrie_services GTest::gmock)

add_executable(scale_benchmark EXCLUDE_FROM_ALL benchmarks/scale.cpp)
target_link_libraries(scale_benchmark PRIVATE kvtrie_services GTest::gmock)

add_executable(eviction_benchmark EXCLUDE_FROM_ALL benchmarks/eviction.cpp support/workloads.cpp)
target_link_libraries(eviction_benchmark PRIVATE kvtrie_eviction)

add_executable(lookup_benchmark EXCLUDE_FROM_ALL benchmarks/lookup.cpp)
target_compile_definitions(lookup_benchmark PRIVATE KVTRIE_PROGRAM="$<TARGET_FILE:kvtrie>")
target_link_libraries(lookup_benchmark PRIVATE kvtrie_client GTest::gmock)
add_dependencies(lookup_benchmark kvtrie)

add_custom_target(benchmarks DEPENDS eviction_benchmark lookup_benchmark scale_benchmark storage_benchmark)

if(NOT KVTRIE_EMULATE_CUDA)
  return()
endif()

function(kvtrie_add_node_benchmark name gpu)
  add_executable(${name} EXCLUDE_FROM_ALL benchmarks/gpu_node.cpp)
  target_compile_options(${name} PRIVATE -O1)
  target_compile_definitions(${name} PRIVATE KVTRIE_PROGRAM="$<TARGET_FILE:kvtrie>" ${ARGN})
  target_link_libraries(${name} PRIVATE kvtrie_client kvtrie_test_support ${gpu} nlohmann_json::nlohmann_json)
  set_target_properties(${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_dependencies(${name} kvtrie)
  add_dependencies(benchmarks ${name})
endfunction()
kvtrie_add_node_benchmark(emulated_node_benchmark kvtrie_cuda_emulated)

# The host's side of libkvtrie_cuda.so as a release builds it, for the two libraries below.
get_target_property(host_sources kvtrie_cuda_emulated SOURCES)
list(FILTER host_sources INCLUDE REGEX "/kernels/cuda/")
list(FILTER host_sources EXCLUDE REGEX "known_product")
add_library(cuda_host_side OBJECT EXCLUDE_FROM_ALL ${host_sources} support/gpu_memory.cpp)
target_link_libraries(cuda_host_side PUBLIC kvtrie_kernels Threads::Threads)
target_include_directories(cuda_host_side PUBLIC emulation/include)
target_compile_definitions(cuda_host_side PRIVATE KVTRIE_VERSION="${kvtrie_VERSION}" KVTRIE_EMULATED)
target_compile_options(cuda_host_side PRIVATE -O2)
set_target_properties(cuda_host_side PROPERTIES UNITY_BUILD_BATCH_SIZE 0 CXX_VISIBILITY_PRESET default EXPORT_COMPILE_COMMANDS OFF)

# A client that asks for libkvtrie_cuda.so gets the one that is loaded.
function(kvtrie_add_gpu_library name)
  add_library(${name} SHARED EXCLUDE_FROM_ALL ${ARGN})
  target_link_libraries(${name} PRIVATE cuda_host_side kvtrie_emulated_kernels)
  target_include_directories(${name} PUBLIC emulation/include)
  set_target_properties(${name} PROPERTIES OUTPUT_NAME kvtrie_cuda LIBRARY_OUTPUT_DIRECTORY ${name} CXX_VISIBILITY_PRESET default)
endfunction()

add_library(replaced_emulation OBJECT EXCLUDE_FROM_ALL emulation/blas.cpp emulation/memory.cpp emulation/streams.cpp)
target_link_libraries(replaced_emulation PRIVATE kvtrie_base)
target_include_directories(replaced_emulation PRIVATE emulation/include)
target_compile_definitions(replaced_emulation PRIVATE cudaHostAlloc=EmulatedHostAlloc cudaMemsetAsync=EmulatedMemset
  cudaMemcpyAsync=EmulatedMemcpy cudaEventRecord=EmulatedRecord cublasLtMatmul=EmulatedMatmul)
set_target_properties(replaced_emulation PROPERTIES CXX_VISIBILITY_PRESET default EXPORT_COMPILE_COMMANDS OFF)
kvtrie_add_gpu_library(null_gpu emulation/null_gpu.cpp $<TARGET_OBJECTS:replaced_emulation>)
kvtrie_add_node_benchmark(null_gpu_benchmark null_gpu KVTRIE_NULL_GPU)

if(NOT KVTRIE_SANITIZE)
  kvtrie_add_gpu_library(watched_gpu support/copy_watch.cpp ../kernels/cuda/launch/known_product.cpp)
  target_link_libraries(watched_gpu PRIVATE kvtrie_emulation)
  target_link_options(watched_gpu PUBLIC ${watch_copies} -fsanitize=address)
  set_target_properties(watched_gpu PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  kvtrie_add_test(gpu_copies_test SOURCES client/gpu_copies_test.cpp support/rig.cpp
    LIBRARIES watched_gpu kvtrie_client kvtrie_services kvtrie_test_support nlohmann_json::nlohmann_json LABEL cuda)
  target_compile_definitions(gpu_copies_test PRIVATE KVTRIE_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
endif()
