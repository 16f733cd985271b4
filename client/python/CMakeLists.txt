find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED HINTS "${Python_SITELIB}/nanobind/cmake")

nanobind_add_module(_native NB_SUPPRESS_WARNINGS
  bindings/calibration.cpp
  bindings/client.cpp
  bindings/events.cpp
  bindings/format.cpp
  bindings/model.cpp
  bindings/module.cpp
  bindings/paged_client.cpp
  bindings/prompts.cpp
  bindings/publisher.cpp
  bindings/replay.cpp
  bindings/snapshot.cpp)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD OFF)
target_link_libraries(_native PRIVATE kvtrie_client kvtrie_prompts_proto)
target_link_options(_native PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/bindings/exports.map")

nanobind_add_stub(native_stub MODULE _native OUTPUT _native.pyi PYTHON_PATH $<TARGET_FILE_DIR:_native> DEPENDS _native)

set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN)  # Where it looks for the CUDA part.
install(TARGETS _native LIBRARY DESTINATION kvtrie COMPONENT python)
if(TARGET kvtrie_cuda)
  install(TARGETS kvtrie_cuda LIBRARY DESTINATION kvtrie COMPONENT python)
endif()
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_native.pyi" DESTINATION kvtrie COMPONENT python)
