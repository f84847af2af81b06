find_package(rapidcheck REQUIRED)

outrider_tests(chat
  SOURCES call_slips_test.cpp constraint_test.cpp grammar_limits_test.cpp jinja_test.cpp next_templates_test.cpp pocket.cpp prompt_test.cpp
    property_test.cpp reply_parser_test.cpp token_rules_test.cpp
  LINKS outrider_chat outrider_test_models rapidcheck)

# The tests in Python have a real validator judge what this writes.
add_executable(random_replies random_replies.cpp pocket.cpp)
target_include_directories(random_replies PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(random_replies PRIVATE -O1)
target_link_libraries(random_replies PRIVATE outrider_chat)
