file(READ checkpoint/qwen35.jinja qwen35_template)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS checkpoint/qwen35.jinja)
configure_file(checkpoint/templates.h.in generated/model/checkpoint/templates.h @ONLY)

# This is a library of its own so that the sanitizers' build of the chat parsers needs no device.
outrider_room(checkpoint
  SOURCES
    checkpoint/checkpoint.cpp checkpoint/config.cpp checkpoint/dflash.cpp
    checkpoint/llama.cpp checkpoint/model_files.cpp checkpoint/qwen35.cpp checkpoint/qwen4.cpp checkpoint/rope.cpp
    checkpoint/settings.cpp checkpoint/tensor_names.cpp checkpoint/tensor_part.cpp checkpoint/tensor_table.cpp
  LINKS outrider_formats)
target_include_directories(outrider_checkpoint PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)

outrider_room(model
  SOURCES
    decoder.cpp forward.cpp loader.cpp model.cpp ngram_table.cpp sparse_layer.cpp state_layout.cpp stream_plan.cpp
    stream_residual.cpp streamed_weights.cpp weights.cpp
    draft/block_model.cpp draft/draft_head.cpp draft/shortlist.cpp draft/weights.cpp
    shards/cutter.cpp shards/lookup.cpp shards/plan.cpp shards/hand_over.cpp
  LINKS outrider_checkpoint outrider_ops)
