outrider_room(ops_offload
  SOURCES expert_product.cpp expert_slots.cpp host_copies.cpp job_runner.cpp job_worker.cpp
  LINKS outrider_ops_cpu)

# Without VNNI and VBMI, AVX-512 would gain too little over AVX2.
outrider_kernels(ops_offload SETS portable avx2 avx512_vbmi neon SOURCES kernels/product.cpp)
