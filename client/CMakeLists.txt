find_package(absl CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 17)

add_library(kvtrie_client STATIC
  api/checks.cpp
  api/client.cpp
  api/descriptions.cpp
  api/hand_off.cpp
  api/layerwise_get.cpp
  api/objects.cpp
  api/pins.cpp
  api/prompt.cpp
  api/reporter.cpp
  api/session.cpp
  api/writer_codec.cpp
  core/frame_encoder.cpp
  core/rank_shard.cpp
  events/event_follower.cpp
  extensions/near_duplicates/alignment.cpp
  extensions/near_duplicates/base_cache.cpp
  extensions/near_duplicates/base_choice.cpp
  extensions/near_duplicates/base_frame.cpp
  extensions/near_duplicates/base_manifest.cpp
  extensions/near_duplicates/candidates.cpp
  extensions/near_duplicates/extension.cpp
  extensions/near_duplicates/gather.cpp
  extensions/near_duplicates/information.cpp
  extensions/near_duplicates/min_hash.cpp
  extensions/near_duplicates/near_write.cpp
  extensions/near_duplicates/nearest.cpp
  extensions/near_duplicates/similarity_record.cpp
  extensions/replay/archive.cpp
  lookup/block_locations.cpp
  lookup/explain.cpp
  lookup/fanout.cpp
  lookup/lookup.cpp
  lookup/node_client.cpp
  lookup/router.cpp
  lookup/search.cpp
  lookup/stamps.cpp
  parallel/device.cpp
  parallel/gpu_encoder.cpp
  parallel/gpu_loader.cpp
  parallel/gpu_work.cpp
  parallel/joint_read.cpp
  parallel/joint_write.cpp
  profiles/profile_cache.cpp
  profiles/profile_file.cpp
  publishing/profile_follower.cpp
  publishing/publisher.cpp
  read/fetcher.cpp
  read/frame_decoder.cpp
  read/layerwise_read.cpp
  read/loader.cpp
  read/object_read.cpp
  read/reader.cpp
  write/batch_encoder.cpp
  write/object_write.cpp
  write/put_pipeline.cpp
  write/replica_streams.cpp
  write/write_plan.cpp
  write/writer.cpp)
target_compile_options(kvtrie_client PRIVATE $<$<CONFIG:Release>:-O2>)
target_link_libraries(kvtrie_client
  PUBLIC kvtrie_common kvtrie_kernels absl::flat_hash_map
  PRIVATE nlohmann_json::nlohmann_json spdlog::spdlog ${CMAKE_DL_LIBS})

if(KVTRIE_BUILD_PYTHON)
  add_subdirectory(python)
endif()
