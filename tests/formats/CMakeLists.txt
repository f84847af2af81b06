find_package(rapidcheck REQUIRED)

add_library(outrider_test_files STATIC test_files.cpp)
target_include_directories(outrider_test_files PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(outrider_test_files PUBLIC outrider_formats)

outrider_tests(formats
  SOURCES codecs_test.cpp mapped_file_test.cpp readers_property_test.cpp readers_test.cpp
  LINKS outrider_test_files rapidcheck)
