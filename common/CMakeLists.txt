# Only its headers: the library is loaded at first use.
find_path(UCX_INCLUDE_DIR ucp/api/ucp.h REQUIRED)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 20)

add_library(kvtrie_common STATIC
  async/byte_budget.cpp
  async/event_loop.cpp
  async/signal.cpp
  async/spawn.cpp
  async/thread_pool.cpp
  buffer/buffer_pool.cpp
  cluster/greeting.cpp
  cluster/view.cpp
  frame/checksum.cpp
  frame/frame.cpp
  frame/object_frame.cpp
  keys/key_chain.cpp
  keys/model_label.cpp
  keys/root.cpp
  keys/sha256.cpp
  keys/state_key.cpp
  rpc/address.cpp
  rpc/channel.cpp
  rpc/ip.cpp
  rpc/keyring.cpp
  rpc/wire.cpp
  transport/choice.cpp
  transport/client_connection.cpp
  transport/connection.cpp
  transport/connection_pool.cpp
  transport/dialer.cpp
  transport/direct_transport.cpp
  transport/grpc/grpc_transport.cpp
  transport/grpc/profile_transfer.cpp
  transport/packet.cpp
  transport/ring_stream.cpp
  transport/shm/shared_ring.cpp
  transport/tcp/socket_stream.cpp
  transport/tcp/tls_stream.cpp
  transport/ucx/context.cpp
  transport/ucx/library.cpp
  transport/ucx/ucx_ring.cpp
  transport/ucx/worker.cpp)
set_source_files_properties(keys/sha256.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_options(kvtrie_common PRIVATE $<$<CONFIG:Release>:-O2>)
target_compile_definitions(kvtrie_common PUBLIC KVTRIE_VERSION="${PROJECT_VERSION}")
target_include_directories(kvtrie_common SYSTEM PRIVATE "${UCX_INCLUDE_DIR}")
target_link_libraries(kvtrie_common
  PUBLIC kvtrie_base kvtrie_proto prometheus-cpp::core Threads::Threads
  PRIVATE OpenSSL::SSL OpenSSL::Crypto PkgConfig::xxhash ${CMAKE_DL_LIBS})
