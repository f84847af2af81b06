find_package(ZLIB REQUIRED)

# This is a program of its own so that the sanitizers' build of it needs no device.
outrider_tests(images SOURCES images_test.cpp LINKS outrider_images ZLIB::ZLIB)
