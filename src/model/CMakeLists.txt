file(READ checkpoint/qwen35.jinja qwen35_template)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS checkpoint/qwen35.jinja)
configure_file(checkpoint/templates.h.in generated/model/checkpoint/templates.h @ONLY)

outrider_room(model
  SOURCES
    decoder.cpp forward.cpp loader.cpp model.cpp state_layout.cpp weights.cpp
    checkpoint/checkpoint.cpp checkpoint/config.cpp checkpoint/dflash.cpp
    checkpoint/llama.cpp checkpoint/model_files.cpp checkpoint/qwen35.cpp checkpoint/rope.cpp checkpoint/settings.cpp
    checkpoint/tensor_table.cpp
    draft/block_model.cpp draft/draft_head.cpp draft/shortlist.cpp draft/weights.cpp
  LINKS outrider_formats outrider_ops)
target_include_directories(outrider_model PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
