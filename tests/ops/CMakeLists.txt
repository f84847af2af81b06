outrider_tests(ops
  SOURCES numbers.cpp weights.cpp workbench.cpp row_check.cpp
          attention_test.cpp coded_chunk_test.cpp cpu_test.cpp delta_rule_test.cpp experts_test.cpp program_test.cpp project_test.cpp
          drafting_test.cpp sample_test.cpp
  LINKS outrider_ops)
if(OUTRIDER_CUDA)
  target_sources(ops_tests PRIVATE errand_test.cpp)
endif()
