# outrider_precompile(TARGET HOLDER [HEADERS files...] [LINKS libraries...] [OPTIONS flags...]) gives TARGET the
# precompiled header of HOLDER, which the first call defines. GCC takes it only if both have the libraries' macros and
# the same kind of addressing, and both or neither are optimised.
# A source with a higher level of optimisation must set SKIP_PRECOMPILE_HEADERS, or GCC 12 may crash on it.
function(outrider_precompile target holder)
  if(NOT OUTRIDER_PRECOMPILE)
    return()
  endif()
  if(NOT TARGET ${holder})
    cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "HEADERS;LINKS;OPTIONS")
    file(CONFIGURE OUTPUT ${holder}.cpp CONTENT "")
    add_library(${holder} OBJECT ${CMAKE_CURRENT_BINARY_DIR}/${holder}.cpp)
    target_precompile_headers(${holder} PRIVATE ${PROJECT_SOURCE_DIR}/cmake/precompiled.h ${arg_HEADERS})
    target_link_libraries(${holder} PRIVATE ${arg_LINKS})
    target_compile_options(${holder} PRIVATE ${arg_OPTIONS})
    get_target_property(independent ${target} POSITION_INDEPENDENT_CODE)
    set_target_properties(${holder} PROPERTIES POSITION_INDEPENDENT_CODE ${independent})
  endif()
  target_precompile_headers(${target} REUSE_FROM ${holder})
endfunction()

# outrider_room(NAME SOURCES files... LINKS libraries...) defines the library outrider_NAME.
function(outrider_room name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINKS")
  add_library(outrider_${name} STATIC ${arg_SOURCES})
  target_include_directories(outrider_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(outrider_${name} PUBLIC fmt::fmt Threads::Threads ${arg_LINKS})
  if(OUTRIDER_QUICK_BUILD AND NOT name MATCHES "^(formats|ops_cpu|ops_offload)$")
    target_compile_options(outrider_${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
    outrider_precompile(outrider_${name} outrider_quick_headers OPTIONS -O0)
  else()
    outrider_precompile(outrider_${name} outrider_headers)
  endif()
endfunction()

# outrider_tests(NAME SOURCES files... LINKS libraries...) defines the GoogleTest program NAME_tests.
# Tests run in the repository's root and name their data relative to it.
function(outrider_tests name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINKS")
  add_executable(${name}_tests ${arg_SOURCES})
  target_include_directories(${name}_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_options(${name}_tests PRIVATE -O1)
  target_link_libraries(${name}_tests PRIVATE outrider_test_main ${arg_LINKS})
  set_target_properties(${name}_tests PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  outrider_precompile(${name}_tests outrider_test_headers HEADERS <gmock/gmock.h> LINKS GTest::gmock)
  gtest_discover_tests(${name}_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} DISCOVERY_MODE PRE_TEST
                       EXTRA_ARGS ${OUTRIDER_TEST_ARGUMENTS})
endfunction()
