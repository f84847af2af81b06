outrider_tests(engine
  SOURCES block_drafts_test.cpp cache_dir_test.cpp card_sharing_test.cpp cards_test.cpp expert_policy_test.cpp
          failures_test.cpp harness.cpp images_test.cpp integrated_gpu_test.cpp lending_test.cpp memory_plan_test.cpp
          offload_test.cpp other_models_test.cpp prefill_costs_test.cpp prefix_cache_test.cpp ranks_test.cpp
          requests_test.cpp same_text_test.cpp shortlists_test.cpp speculation_test.cpp streaming_test.cpp
          streams_test.cpp
  LINKS outrider_engine outrider_test_models outrider_text nlohmann_json::nlohmann_json)

add_executable(time_draft EXCLUDE_FROM_ALL time_draft.cpp)
target_link_libraries(time_draft PRIVATE outrider_spec)
