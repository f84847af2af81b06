add_library(outrider_test_workbench STATIC numbers.cpp program.cpp weights.cpp workbench.cpp)
target_include_directories(outrider_test_workbench PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(outrider_test_workbench PRIVATE -O1)
target_link_libraries(outrider_test_workbench PUBLIC outrider_ops GTest::gtest)

outrider_tests(ops
  SOURCES
    attention_test.cpp cards_test.cpp cpu_job_test.cpp cpu_test.cpp delta_rule_test.cpp drafting_test.cpp
    expert_product_test.cpp experts_test.cpp generic_chunk_test.cpp host_chunks.cpp program_test.cpp project_test.cpp
    row_check.cpp sample_test.cpp sparse_attention_test.cpp streams_test.cpp sum_order_test.cpp tree_plan_test.cpp
    expert_memory_test.cpp
  LINKS outrider_test_workbench outrider_ops_offload)
