add_subdirectory(cpu)
add_subdirectory(offload)
add_subdirectory(cuda)

add_library(outrider_ops INTERFACE)
target_link_libraries(outrider_ops INTERFACE outrider_ops_cpu outrider_ops_cuda outrider_formats)
