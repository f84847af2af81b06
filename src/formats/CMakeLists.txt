outrider_room(formats
  SOURCES codecs.cpp companions.cpp gguf.cpp json_file.cpp json_object.cpp mapped_file.cpp quantisation_config.cpp
          row_table.cpp safetensors.cpp scaled_rows.cpp scaled_tensor.cpp shard_index.cpp
  LINKS nlohmann_json::nlohmann_json)
# The codecs' loops are written for the vectoriser.
set_source_files_properties(codecs.cpp row_table.cpp scaled_rows.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math"
  SKIP_PRECOMPILE_HEADERS ON)

add_subdirectory(hub)
