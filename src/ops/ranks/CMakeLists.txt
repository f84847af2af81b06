# Without Gloo, as in a cross-build, everything works but CPU ranks in separate processes.
find_library(OUTRIDER_GLOO_LIBRARY gloo)
if(OUTRIDER_GLOO_LIBRARY)
  outrider_room(ops_ranks SOURCES gloo.cpp in_process.cpp nccl.cpp LINKS ${OUTRIDER_GLOO_LIBRARY} ${CMAKE_DL_LIBS})
else()
  outrider_room(ops_ranks SOURCES no_gloo.cpp in_process.cpp nccl.cpp LINKS ${CMAKE_DL_LIBS})
endif()
