outrider_room(ops_cpu
  SOURCES attention.cpp delta_rule.cpp device.cpp drafting.cpp experts.cpp indexer.cpp instruction_set.cpp machine.cpp
          panels.cpp products.cpp regrouped.cpp sample.cpp shards.cpp streams.cpp thread_pool.cpp vision.cpp
  LINKS outrider_formats)

# Kernels are written once and compiled for each instruction set, into a namespace of its name.
# outrider_kernels(ROOM SETS names... SOURCES files...) adds those of the sets that the target processor can have.
function(outrider_kernels room)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SETS;SOURCES")
  set(flags_portable -DOUTRIDER_LANES=4)
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
    set(flags_avx2 -DOUTRIDER_LANES=8 -mavx2 -mfma -mf16c)
  endif()
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64" AND OUTRIDER_QUICK_BUILD)
    target_compile_definitions(outrider_${room} PRIVATE OUTRIDER_WITHOUT_AVX512)
  elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
    set(flags_avx512 -DOUTRIDER_LANES=16 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
    set(flags_avx512_vnni ${flags_avx512} -DOUTRIDER_VNNI -mavx512vnni)
    set(flags_avx512_vbmi ${flags_avx512_vnni} -mavx512vbmi -mprfchw)
  elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
    # Scheduling before the registers are allocated would spill the tiles' sums.
    set(flags_neon -DOUTRIDER_LANES=4 -DOUTRIDER_NEON -march=armv8.2-a+dotprod -fno-schedule-insns)
  endif()
  foreach(name IN LISTS arg_SETS)
    if(DEFINED flags_${name})
      set(target outrider_${room}_${name})
      add_library(${target} OBJECT ${arg_SOURCES})
      target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
      target_compile_options(${target} PRIVATE -DOUTRIDER_ISA=${name} -fno-math-errno ${flags_${name}})
      target_sources(outrider_${room} PRIVATE $<TARGET_OBJECTS:${target}>)
    endif()
  endforeach()
endfunction()

outrider_kernels(ops_cpu
  SETS portable avx2 avx512 avx512_vnni neon
  SOURCES kernels/attention.cpp kernels/delta_rule.cpp kernels/float_product.cpp kernels/quantised_product.cpp
          kernels/rows.cpp kernels/staged_product.cpp)
