find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)
find_package(GIF 5.1 REQUIRED)
pkg_check_modules(WEBP REQUIRED IMPORTED_TARGET libwebpdemux libwebp)

# This is a library of its own so that the sanitizers' build of the decoders needs no device.
outrider_room(images
  SOURCES decode.cpp gif.cpp image.cpp jpeg.cpp png.cpp resize.cpp webp.cpp
  LINKS JPEG::JPEG PNG::PNG GIF::GIF PkgConfig::WEBP OpenSSL::Crypto)
outrider_room(vision
  SOURCES tower.cpp tower_files.cpp tower_weights.cpp
  LINKS outrider_images outrider_model)
# Their loops are written for the vectoriser.
set_source_files_properties(resize.cpp tower_files.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math"
  SKIP_PRECOMPILE_HEADERS ON)
