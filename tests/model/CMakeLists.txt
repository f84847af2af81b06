add_library(outrider_test_models STATIC test_models.cpp test_towers.cpp)
target_link_libraries(outrider_test_models PUBLIC outrider_test_files)

add_executable(write_test_models write_test_models.cpp)
target_link_libraries(write_test_models PRIVATE outrider_test_models)

add_executable(count_undraftable EXCLUDE_FROM_ALL count_undraftable.cpp)
target_include_directories(count_undraftable PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(count_undraftable PRIVATE outrider_model outrider_text)

add_library(outrider_rank_script STATIC rank_script.cpp)
target_include_directories(outrider_rank_script PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(outrider_rank_script PUBLIC outrider_model)

add_executable(measure_shards measure_shards.cpp)
target_link_libraries(measure_shards PRIVATE outrider_rank_script)

outrider_tests(model
  SOURCES block_draft_test.cpp cache_type_test.cpp checkpoint_test.cpp draft_rounds_test.cpp logits_test.cpp
          model_test.cpp published_layouts_test.cpp qwen4_files_test.cpp sequence.cpp shards_test.cpp
          shortlist_test.cpp state_layout_test.cpp streamed_weights_test.cpp
  LINKS outrider_model outrider_rank_script outrider_test_models outrider_test_workbench outrider_text)

# This is a program of its own because it replaces some of the C library's mathematics.
outrider_tests(bits
  SOURCES rounded_libm.cpp sequence.cpp stored_bits_test.cpp
  LINKS outrider_model outrider_test_workbench)
