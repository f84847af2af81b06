outrider_room(engine
  SOURCES
    engine.cpp masks.cpp prefill.cpp request_speculation.cpp round.cpp scheduler.cpp sequence.cpp speculator.cpp
    memory/page_pool.cpp memory/prefix_cache.cpp memory/residency.cpp
    startup/loaded_model.cpp startup/memory_plan.cpp startup/tuning_file.cpp startup/warm_up.cpp
  LINKS outrider_spec spdlog::spdlog nlohmann_json::nlohmann_json)
set_source_files_properties(startup/tuning_file.cpp PROPERTIES
  COMPILE_DEFINITIONS OUTRIDER_BUILD="${PROJECT_VERSION}+cuda${CMAKE_CUDA_COMPILER_VERSION}")
