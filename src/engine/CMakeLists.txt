find_package(OpenSSL REQUIRED COMPONENTS Crypto)
pkg_check_modules(XXHASH REQUIRED libxxhash>=0.8)  # only its header is used

outrider_room(engine
  SOURCES
    engine.cpp masks.cpp prefill.cpp prefill_costs.cpp request_speculation.cpp round.cpp scheduler.cpp sequence.cpp
    speculator.cpp
    memory/block_files.cpp memory/cached_pages.cpp memory/copier.cpp memory/disk_tier.cpp memory/fetches.cpp
    memory/hashes.cpp memory/host_pool.cpp memory/page_pool.cpp memory/prefix.cpp memory/prefix_cache.cpp
    memory/lending.cpp memory/prefix_eviction.cpp memory/residency.cpp memory/swap.cpp
    image_rows.cpp prompt_images.cpp
    ranks/all_ranks.cpp ranks/card_sharing.cpp ranks/follower.cpp ranks/join.cpp ranks/loaded_ranks.cpp ranks/pieces.cpp
    ranks/rank.cpp ranks/rank_memory.cpp ranks/rank_start.cpp ranks/settings.cpp ranks/socket.cpp ranks/team.cpp
    startup/cache_identity.cpp startup/limit_notes.cpp startup/loaded_model.cpp startup/loaded_tower.cpp
    startup/memory_plan.cpp startup/offload_plan.cpp startup/self_check.cpp startup/shared_block.cpp
    startup/streaming_plan.cpp startup/tuning_file.cpp startup/warm_up.cpp
  LINKS outrider_spec outrider_vision OpenSSL::Crypto spdlog::spdlog nlohmann_json::nlohmann_json)
set_source_files_properties(startup/tuning_file.cpp PROPERTIES
  COMPILE_DEFINITIONS OUTRIDER_BUILD="${PROJECT_VERSION}+cuda${CMAKE_CUDA_COMPILER_VERSION}")
set_source_files_properties(memory/hashes.cpp PROPERTIES INCLUDE_DIRECTORIES "${XXHASH_INCLUDE_DIRS}")
