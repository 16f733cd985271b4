# Builds alone too (cmake -S kernels), with nothing but a compiler and GoogleTest. Highway and CUDA are optional.
cmake_minimum_required(VERSION 3.22)
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  project(kvtrie_kernels LANGUAGES CXX)
  file(STRINGS ../CMakeLists.txt whole_project REGEX "^project")
  string(REGEX MATCH "[0-9.]+" kvtrie_VERSION "${whole_project}")
  include(../cmake/Defaults.cmake)
endif()

add_library(kvtrie_kernels STATIC
  backends/kv_rows.cpp
  backends/choice.cpp
  codecs/registry.cpp
  codecs/exact/exact.cpp
  codecs/exact/exact_chunk.cpp
  codecs/ladder/ladder.cpp
  codecs/ladder/ladder_bits.cpp
  codecs/ladder/ladder_predictor.cpp
  codecs/predictive/predictive.cpp
  codecs/predictive/decoder.cpp
  codecs/predictive/encoder.cpp
  codecs/predictive/guard.cpp
  codecs/predictive/importance.cpp
  codecs/predictive/payload.cpp
  codecs/predictive/span.cpp
  codecs/predictive/stand_ins.cpp
  codecs/predictive/tally.cpp
  codecs/raw/raw.cpp
  codecs/tokens/replay.cpp
  codecs/tokens/distribution.cpp
  codecs/tokens/payload.cpp
  codecs/residual/residual.cpp
  codecs/residual/encoder.cpp
  codecs/residual/guide.cpp
  codecs/residual/payload.cpp
  codecs/residual/prices.cpp
  codecs/residual/reference.cpp
  codecs/turbo/turbo.cpp
  codecs/turbo/turbo_chunk.cpp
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
