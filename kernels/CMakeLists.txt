# Builds alone too (cmake -S kernels), with nothing but a compiler, and GoogleTest and nvcc for the tests. Highway is optional.
cmake_minimum_required(VERSION 3.22)
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  project(kvtrie_kernels LANGUAGES CXX)
  file(STRINGS ../CMakeLists.txt whole_project REGEX "^project")
  string(REGEX MATCH "[0-9.]+" kvtrie_VERSION "${whole_project}")
  include(../cmake/Defaults.cmake)
endif()

file(GLOB_RECURSE codec_sources CONFIGURE_DEPENDS codecs/*.cpp)
add_library(kvtrie_kernels STATIC
  backends/kv_rows.cpp
  backends/choice.cpp
  ${codec_sources}
  format/profile.cpp
  format/rans.cpp
  format/tensors.cpp
  format/turbo.cpp
  parallel/collective_scheduler.cpp
  backends/scalar/byte_steps.cpp
  backends/scalar/rans_coder.cpp
  backends/scalar/scalar_backend.cpp
  backends/scalar/turbo_steps.cpp)
target_link_libraries(kvtrie_kernels PUBLIC kvtrie_base)

find_package(hwy CONFIG QUIET)
if(hwy_FOUND)
  target_sources(kvtrie_kernels PRIVATE backends/simd/simd_backend.cpp)
  set_source_files_properties(backends/simd/simd_backend.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_compile_definitions(kvtrie_kernels PRIVATE KVTRIE_HAVE_SIMD)
  target_link_libraries(kvtrie_kernels PRIVATE hwy::hwy)
else()
  message(WARNING "Highway (libhwy-dev) is missing: only the slow scalar back end is built")
endif()

add_subdirectory(cuda)

if(KVTRIE_BUILD_TESTS)
  add_subdirectory("${KVTRIE_ROOT}/tests/kernels" tests)
endif()
