include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  set(nvcc_found ON)
else()
  set(nvcc_found OFF)
endif()

option(OUTRIDER_CUDA "Build the CUDA device" ${nvcc_found})
option(OUTRIDER_TESTS "Build the tests" ON)
option(OUTRIDER_PRECOMPILE "Precompile the standard headers" ON)
option(OUTRIDER_QUICK_BUILD "Optimise only the CPU device and the codecs, and leave out AVX-512" OFF)
option(OUTRIDER_QUICK_KERNELS "Compile the kernels only to check them, without optimisation" OFF)
set(OUTRIDER_SANITIZE "" CACHE STRING "Sanitizers for all C++ code, such as address,undefined or thread")
# 80 and 120 also keep their PTX, for the cards that are not listed.
set(OUTRIDER_CUDA_ARCHITECTURES "80;86-real;89-real;90a-real;120" CACHE STRING "GPU architectures to build kernels for")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)  # so that the library links into a shared object
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  if(OUTRIDER_PRECOMPILE)
    # Without this, ccache stores nothing that was compiled with a precompiled header.
    list(PREPEND CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros)
  endif()
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

# The compiler must not fuse a multiply and an add on its own: the order of roundings is part of each operator.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off>")
# Otherwise position-independent code could inline no function that another file may call.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>")
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  # Text and files are then read as on x86, where the tests run.
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsigned-char;-Wno-psabi>")
endif()
if(OUTRIDER_SANITIZE)
  foreach(option -fsanitize=${OUTRIDER_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
    add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${option}>")
  endforeach()
  add_link_options(-fsanitize=${OUTRIDER_SANITIZE})
endif()

if(OUTRIDER_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES ${OUTRIDER_CUDA_ARCHITECTURES})
  set(CMAKE_CUDA_STANDARD 20)
  enable_language(CUDA)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # Debian 12's CMake does not know it
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  find_package(CUDAToolkit REQUIRED)
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(fmt REQUIRED)
find_package(spdlog REQUIRED)
find_package(nlohmann_json REQUIRED)
