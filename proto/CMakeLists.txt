# PLAIN files get no gRPC code.
function(kvtrie_add_protos target)
  cmake_parse_arguments(PROTO "" "" "SERVICES;PLAIN;LIBRARIES" ${ARGN})
  add_library(${target} STATIC)
  foreach(proto IN LISTS PROTO_SERVICES PROTO_PLAIN)
    string(REGEX REPLACE "\\.proto$" "" stem "${CMAKE_CURRENT_BINARY_DIR}/${proto}")
    set(outputs "${stem}.pb.cc" "${stem}.pb.h")
    set(grpc)
    if(proto IN_LIST PROTO_SERVICES)
      list(APPEND outputs "${stem}.grpc.pb.cc" "${stem}.grpc.pb.h")
      set(grpc --grpc_out "${CMAKE_CURRENT_BINARY_DIR}" "--plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>")
    endif()
    add_custom_command(OUTPUT ${outputs}
      COMMAND protobuf::protoc -I "${CMAKE_CURRENT_SOURCE_DIR}" --cpp_out "${CMAKE_CURRENT_BINARY_DIR}" ${grpc} "${proto}"
      DEPENDS "${proto}"
      WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
      VERBATIM)
    target_sources(${target} PRIVATE ${outputs})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)  # Half the time to compile.
  target_include_directories(${target} SYSTEM PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>")
  target_link_libraries(${target} PUBLIC gRPC::grpc++ protobuf::libprotobuf ${PROTO_LIBRARIES})
endfunction()

kvtrie_add_protos(kvtrie_proto SERVICES kvtrie/v1/cache.proto kvtrie/v1/cluster.proto kvtrie/v1/direct.proto
  kvtrie/v1/events.proto)
kvtrie_add_protos(kvtrie_node_proto PLAIN kvtrie/records/v1/record.proto LIBRARIES kvtrie_proto)
kvtrie_add_protos(kvtrie_prompts_proto PLAIN kvtrie/v1/prompts.proto)
kvtrie_add_protos(kvtrie_etcd_proto PLAIN etcd/kv.proto etcd/lease.proto)
