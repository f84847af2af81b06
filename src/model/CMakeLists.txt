outrider_room(model
  SOURCES
    forward.cpp model.cpp weights.cpp
    checkpoint/checkpoint.cpp checkpoint/config.cpp checkpoint/draft_checkpoint.cpp checkpoint/draft_config.cpp
    checkpoint/tensor_table.cpp
    draft/block_model.cpp draft/draft_head.cpp draft/shortlist.cpp draft/weights.cpp
  LINKS outrider_formats outrider_ops)
