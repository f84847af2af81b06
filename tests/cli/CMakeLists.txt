outrider_tests(cli
  SOURCES arguments_test.cpp bench_test.cpp choosing_test.cpp hub_names_test.cpp prompt_text_test.cpp tune_test.cpp
  LINKS outrider_cli outrider_test_files)
