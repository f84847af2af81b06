find_package(Boost 1.74 REQUIRED)
pkg_check_modules(PROMETHEUS REQUIRED IMPORTED_TARGET prometheus-cpp-core)

include(page/page.cmake)

outrider_room(server
  SOURCES
    access.cpp
    dialects/chat_completions.cpp
    dialects/choice_set.cpp
    dialects/completions.cpp
    dialects/content.cpp
    dialects/format_fields.cpp
    dialects/history.cpp
    dialects/image_part.cpp
    dialects/infill.cpp
    dialects/messages.cpp
    dialects/raw_prompt.cpp
    dialects/reply_json.cpp
    dialects/request_fields.cpp
    dialects/responses_reply.cpp
    dialects/responses_request.cpp
    dialects/sampling_fields.cpp
    dialects/tokenizer_routes.cpp
    dialects/tool_list.cpp
    generation.cpp
    http_server.cpp
    metrics.cpp
    model_pool.cpp
    reply_defaults.cpp
    request_json.cpp
    route_table.cpp
    routes.cpp
    server.cpp
  LINKS outrider_chat)
target_sources(outrider_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/page/files.cpp)
target_link_libraries(outrider_server
  PRIVATE Boost::headers PkgConfig::PROMETHEUS nlohmann_json::nlohmann_json spdlog::spdlog)
set_source_files_properties(dialects/tokenizer_routes.cpp PROPERTIES
  COMPILE_DEFINITIONS OUTRIDER_VERSION="${PROJECT_VERSION}")
set_source_files_properties(http_server.cpp PROPERTIES COMPILE_DEFINITIONS BOOST_ASIO_NO_DEPRECATED)
