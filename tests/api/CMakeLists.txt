outrider_tests(api SOURCES api_test.cpp LINKS outrider_api outrider_test_models)

# For clang-tidy. test_install.py builds it against an installed copy.
add_executable(ask EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/ask/ask.cpp)
target_link_libraries(ask PRIVATE outrider_api)
