set(targets codec_targets.cpp file_targets.cpp frame_target.cpp message_target.cpp)
set(libraries kvtrie_client kvtrie_services kvtrie_test_support nlohmann_json::nlohmann_json)

# The entry points are compiled here too, so that they are linted.
add_compile_definitions(KVTRIE_TESTS_DIR="${KVTRIE_ROOT}/tests")
kvtrie_add_test(fuzz_test SOURCES ${targets} fuzz_test.cpp fuzzer.cpp LIBRARIES ${libraries})

if(KVTRIE_SANITIZE MATCHES fuzzer-no-link)
  add_executable(fuzzer ${targets} fuzzer.cpp)
  target_compile_options(fuzzer PRIVATE -fno-sanitize=fuzzer-no-link)  # Only the product's branches guide it.
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
  target_link_libraries(fuzzer PRIVATE ${libraries})
endif()
