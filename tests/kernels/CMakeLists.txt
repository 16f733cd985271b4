add_library(kvtrie_test_support STATIC
  ../support/owned_kv.cpp
  ../support/real_shapes.cpp
  ../support/toy_model.cpp
  ../support/toy_profile.cpp)
set_source_files_properties(../support/real_shapes.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_options(kvtrie_test_support PRIVATE -O1)
target_link_libraries(kvtrie_test_support PUBLIC kvtrie_kernels GTest::gmock)

kvtrie_add_test(kernels_test
  SOURCES
    backend_test.cpp
    codec_test.cpp
    dtype_test.cpp
    exact_test.cpp
    ladder_test.cpp
    predictive_test.cpp
    profile_test.cpp
    rans_test.cpp
    residual_test.cpp
    tokens_test.cpp
    turbo_test.cpp
  LIBRARIES kvtrie_test_support)

add_subdirectory(cuda)
