# The plans need no CUDA, so every build tests them.
set(plans attention/tree_plan.cpp experts/expert_plan.cpp matmul/large_m_plan.cpp matmul/small_m_plan.cpp
  card_choice.cpp runtime/step_data.cpp)
if(NOT OUTRIDER_CUDA)
  outrider_room(ops_cuda SOURCES absent.cpp ${plans})
  return()
endif()

outrider_room(ops_cuda
  SOURCES
    device.cpp
    attention/attention.cu attention/attention_inputs.cu attention/prefill.cu
    attention/cache_map.cpp attention/pipeline_prefill.cu attention/pipeline_tree.cu
    attention/indexer_choice.cu attention/indexer_inputs.cu attention/indexer_scores.cu attention/sparse.cu
    delta_rule/chunks.cu delta_rule/prefill.cu delta_rule/tree.cu delta_rule/walk.cu
    drafting/block_attention.cu drafting/draft_rows.cu drafting/select.cu
    embed/embed.cu embed/rms_norm.cu
    experts/down.cu experts/gate_up.cu experts/prefill.cu experts/tree.cu
    matmul/gemm.cpp matmul/large_m.cu matmul/small_m.cu ${plans}
    matmul/prefill_gemm.cpp matmul/prefill_mma.cu matmul/prefill_plan.cpp matmul/prefill_wgmma.cu
    offload/cache_plan.cu offload/expert_cache.cpp offload/expert_fetch.cu offload/expert_store.cpp
    offload/stager.cpp
    runtime/built_features.cu runtime/context.cpp runtime/graph.cpp runtime/step_copies.cu
    runtime/handles.cpp runtime/lookahead.cpp runtime/memory.cpp runtime/tensor_map.cpp
    runtime/nvml.cpp runtime/select_card.cpp
    runtime/copy_stream.cpp
    sample/sample.cu
    shards/exchange.cu shards/experts.cu shards/project.cpp
    streams/mixer.cu streams/ngram.cu streams/rows.cu
    vision/linear.cu vision/patch_attention.cu vision/patch_rows.cu
    weights/repack.cu weights/uploader.cpp
  LINKS outrider_ops_offload)
target_link_libraries(outrider_ops_cuda PRIVATE CUDA::cudart_static)
# GCC would note that version 4.6 passed arguments as aligned as a tensor map differently.
set_source_files_properties(matmul/prefill_plan.cpp PROPERTIES COMPILE_OPTIONS -Wno-psabi)
# Without --fmad=false two schedules of one operator could round differently.
target_compile_options(outrider_ops_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--fmad=false>")
if(OUTRIDER_QUICK_KERNELS AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  target_compile_options(outrider_ops_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--Ofast-compile=max>)
  set_source_files_properties(runtime/select_card.cpp PROPERTIES COMPILE_DEFINITIONS OUTRIDER_QUICK_KERNELS)
endif()
