outrider_tests(ops
  SOURCES
    numbers.cpp row_check.cpp weights.cpp workbench.cpp
    attention_test.cpp cpu_test.cpp delta_rule_test.cpp drafting_test.cpp program_test.cpp project_test.cpp
    sample_test.cpp sum_order_test.cpp
    cpu_job_test.cpp experts_test.cpp generic_chunk_test.cpp
  LINKS outrider_ops outrider_ops_offload)
