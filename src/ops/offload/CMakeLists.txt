outrider_room(ops_offload
  SOURCES job_runner.cpp job_worker.cpp x86/tile_product.cpp x86/tile_product_avx512.cpp
  LINKS outrider_ops_cpu)
