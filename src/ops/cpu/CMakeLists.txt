outrider_room(ops_cpu
  SOURCES attention.cpp delta_rule.cpp device.cpp drafting.cpp experts.cpp machine.cpp panels.cpp products.cpp
          regrouped.cpp sample.cpp shards.cpp streams.cpp thread_pool.cpp vision.cpp
  LINKS outrider_formats)

# The kernels are written once and compiled for each instruction set, into a namespace of its name.
function(outrider_kernels name)
  add_library(outrider_kernels_${name} OBJECT
    kernels/attention.cpp kernels/delta_rule.cpp kernels/float_product.cpp kernels/quantised_product.cpp
    kernels/rows.cpp kernels/staged_product.cpp)
  target_include_directories(outrider_kernels_${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(outrider_kernels_${name} PRIVATE -DOUTRIDER_ISA=${name} -fno-math-errno ${ARGN})
  target_sources(outrider_ops_cpu PRIVATE $<TARGET_OBJECTS:outrider_kernels_${name}>)
endfunction()

outrider_kernels(portable -DOUTRIDER_LANES=4)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  outrider_kernels(avx2 -DOUTRIDER_LANES=8 -mavx2 -mfma -mf16c)
  set(avx512 -DOUTRIDER_LANES=16 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  outrider_kernels(avx512 ${avx512})
  outrider_kernels(avx512_vnni ${avx512} -DOUTRIDER_VNNI -mavx512vnni)
endif()
