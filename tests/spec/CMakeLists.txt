outrider_tests(spec SOURCES copying_test.cpp lookup_test.cpp planner_test.cpp simulation.cpp LINKS outrider_spec)
