find_package(absl CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(RocksDB CONFIG REQUIRED)
find_package(tomlplusplus CONFIG REQUIRED)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 22)

# The policies, and their replay on traces. They need no node.
add_library(kvtrie_eviction STATIC
  eviction/choice.cpp
  eviction/history.cpp
  eviction/learned.cpp
  eviction/lru.cpp
  eviction/lru_score.cpp
  eviction/lru_shadow.cpp
  eviction/recent_visits.cpp
  eviction/reuse_model.cpp
  eviction/reuse_policy.cpp
  eviction/turn.cpp
  eviction/usage.cpp
  replay/arc.cpp
  replay/baselines.cpp
  replay/cluster_simulation.cpp
  replay/engine_caches.cpp
  replay/model_config.cpp
  replay/model_layers.cpp
  replay/model_size.cpp
  replay/model_work.cpp
  replay/prefill.cpp
  replay/s3_fifo.cpp
  replay/simulation.cpp
  replay/trace.cpp
  replay/trace_line.cpp)
target_compile_options(kvtrie_eviction PRIVATE $<$<CONFIG:Release>:-O2>)
target_link_libraries(kvtrie_eviction
  PUBLIC kvtrie_base absl::btree absl::flat_hash_map
  PRIVATE absl::strings nlohmann_json::nlohmann_json)

add_library(kvtrie_services STATIC
  auth/authenticator.cpp
  auth/socket_owner.cpp
  auth/tenants.cpp
  cluster/dns_membership.cpp
  cluster/registration.cpp
  cluster/etcd_membership.cpp
  cluster/peer_table.cpp
  cluster/membership_view.cpp
  cluster/static_membership.cpp
  shard/catalog.cpp
  shard/prefix_trie.cpp
  shard/record.cpp
  shard/retentions.cpp
  cluster/copier.cpp
  cluster/model_merger.cpp
  cluster/rebalancer.cpp
  rpc/acceptor.cpp
  rpc/admission.cpp
  rpc/cache_service.cpp
  rpc/cluster_service.cpp
  rpc/data_plane.cpp
  rpc/direct_service.cpp
  rpc/direct_session.cpp
  rpc/frame_reader.cpp
  rpc/grpc_transfers.cpp
  rpc/listener.cpp
  rpc/node.cpp
  rpc/profile_fetcher.cpp
  rpc/uploads.cpp
  shard/pending_writes.cpp
  shard/cache_store.cpp
  shard/capacity_manager.cpp
  shard/learned_wire.cpp
  shard/leases.cpp
  shard/index_loader.cpp
  shard/pins.cpp
  shard/route.cpp
  shard/shards.cpp
  shard/store_learning.cpp
  shard/store_events.cpp
  shard/store_loading.cpp
  shard/store_reads.cpp
  shard/store_retentions.cpp
  shard/store_upkeep.cpp
  shard/publications.cpp
  shard/store_publications.cpp
  shard/tombstones.cpp
  shard/visits.cpp
  storage/memory/blob_memory.cpp
  storage/disk/bad_sectors.cpp
  storage/disk/blob_header.cpp
  storage/disk/blob_index.cpp
  storage/disk/data_folder.cpp
  storage/disk/disk_key.cpp
  storage/disk/disk_tier.cpp
  storage/disk/drive.cpp
  storage/disk/drive_listing.cpp
  storage/disk/drive_set.cpp
  storage/disk/drive_upkeep.cpp
  storage/disk/format_1.cpp
  storage/disk/migration.cpp
  storage/disk/recovery.cpp
  storage/disk/region_file.cpp
  storage/disk/region_table.cpp
  storage/memory/free_list.cpp
  storage/memory/memory_tier.cpp
  storage/tiered_store.cpp
  storage/write_queues.cpp)
target_compile_options(kvtrie_services PRIVATE $<$<CONFIG:Release>:-O2>)
target_link_libraries(kvtrie_services
  PUBLIC kvtrie_eviction kvtrie_common kvtrie_node_proto absl::btree absl::flat_hash_map absl::flat_hash_set
         absl::function_ref absl::node_hash_map absl::str_format absl::strings spdlog::spdlog
  PRIVATE kvtrie_etcd_proto gRPC::grpc++_reflection OpenSSL::Crypto RocksDB::rocksdb-shared prometheus-cpp::pull
          tomlplusplus::tomlplusplus)

add_executable(kvtrie
  cli/bench.cpp
  cli/bench_load.cpp
  cli/display.cpp
  cli/drain.cpp
  cli/drop.cpp
  cli/inspector.cpp
  cli/logging.cpp
  cli/main.cpp
  cli/operation_flags.cpp
  cli/profiles.cpp
  cli/python.cpp
  cli/replay.cpp
  cli/replay_plot.cpp
  cli/replay_report.cpp
  cli/serve.cpp
  cli/settings_sources.cpp
  cli/status.cpp)
target_compile_options(kvtrie PRIVATE $<$<CONFIG:Release>:-O1>)  # The work is in the libraries.
target_link_libraries(kvtrie
  PRIVATE kvtrie_client kvtrie_services absl::synchronization CLI11::CLI11 nlohmann_json::nlohmann_json
          prometheus-cpp::pull tomlplusplus::tomlplusplus)

if(SKBUILD)
  install(TARGETS kvtrie RUNTIME DESTINATION "${SKBUILD_SCRIPTS_DIR}" COMPONENT python)
endif()
