# outrider_room(NAME SOURCES files... LINKS libraries...) defines the library outrider_NAME.
function(outrider_room name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINKS")
  add_library(outrider_${name} STATIC ${arg_SOURCES})
  target_include_directories(outrider_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(outrider_${name} PUBLIC fmt::fmt Threads::Threads ${arg_LINKS})
endfunction()

# outrider_tests(NAME SOURCES files... LINKS libraries...) defines the GoogleTest program NAME_tests.
# Tests run in the repository's root and name their data relative to it.
function(outrider_tests name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINKS")
  add_executable(${name}_tests ${arg_SOURCES})
  target_include_directories(${name}_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_options(${name}_tests PRIVATE -O1)
  target_link_libraries(${name}_tests PRIVATE outrider_test_main ${arg_LINKS})
  gtest_discover_tests(${name}_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} DISCOVERY_MODE PRE_TEST
                       EXTRA_ARGS ${OUTRIDER_TEST_ARGUMENTS})
endfunction()
