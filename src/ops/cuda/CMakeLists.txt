if(NOT OUTRIDER_CUDA)
  outrider_room(ops_cuda SOURCES absent.cpp)
  return()
endif()

outrider_room(ops_cuda
  SOURCES
    context.cpp device.cpp recording.cpp step_data.cpp uploader.cpp
    expert_cache.cpp expert_turn.cu expert_fetch.cu
    errand_runner.cpp errand_worker.cpp tile_product.cpp tile_product_avx512.cpp
    products.cpp project_narrow_plan.cpp project_narrow.cu project_wide_plan.cpp project_wide.cu
    repack.cu rows.cu sample.cu attention.cu attention_inputs.cu
    delta_tree.cu experts_tree.cu experts_gate_up.cu experts_down.cu
    project_prompt.cu delta_prompt.cu experts_prompt.cu
    block_attention.cu draft_rows.cu select.cu
    built_features.cu
  LINKS outrider_ops_cpu CUDA::cudart_static)
# Without --fmad=false two schedules of one operator could round differently.
target_compile_options(outrider_ops_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--fmad=false>")
