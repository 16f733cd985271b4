# Nodes use it too, to copy blocks to each other.
add_library(kvtrie_transport STATIC
  ../../common/transport/choice.cpp
  ../../common/transport/connection_pool.cpp
  ../../common/transport/dialer.cpp
  ../../common/transport/direct_transport.cpp
  ../../common/transport/grpc/grpc_transport.cpp
  ../../common/transport/grpc/profile_transfer.cpp)
target_compile_options(kvtrie_transport PRIVATE $<$<CONFIG:Release>:-O2>)
target_link_libraries(kvtrie_transport PUBLIC kvtrie_common Threads::Threads)
