function(kvtrie_add_proto target proto)
  string(REGEX REPLACE "\\.proto$" "" stem "${CMAKE_CURRENT_BINARY_DIR}/${proto}")
  set(outputs "${stem}.pb.cc" "${stem}.pb.h" "${stem}.grpc.pb.cc" "${stem}.grpc.pb.h")
  add_custom_command(OUTPUT ${outputs}
    COMMAND protobuf::protoc -I "${CMAKE_CURRENT_SOURCE_DIR}" --cpp_out "${CMAKE_CURRENT_BINARY_DIR}"
      --grpc_out "${CMAKE_CURRENT_BINARY_DIR}" "--plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>" "${proto}"
    DEPENDS "${proto}"
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    VERBATIM)
  add_library(${target} STATIC ${outputs})
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF)
  target_include_directories(${target} SYSTEM PUBLIC "${CMAKE_CURRENT_BINARY_DIR}")
  target_link_libraries(${target} PUBLIC gRPC::grpc++ protobuf::libprotobuf ${ARGN})
endfunction()

kvtrie_add_proto(kvtrie_proto kvtrie/v1/cache.proto)
kvtrie_add_proto(kvtrie_record_proto kvtrie/records/v1/record.proto kvtrie_proto)
