find_package(Boost 1.74 REQUIRED)
pkg_check_modules(PROMETHEUS REQUIRED IMPORTED_TARGET prometheus-cpp-core)

foreach(part html css js)
  file(READ page/page.${part} page_${part})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/page.${part})
endforeach()
configure_file(page/files.h.in generated/server/page/files.h @ONLY)

outrider_room(server
  SOURCES
    access.cpp
    dialects/chat_completions.cpp
    dialects/completions.cpp
    dialects/content.cpp
    dialects/history.cpp
    dialects/messages.cpp
    dialects/reply_json.cpp
    dialects/request_fields.cpp
    dialects/responses_reply.cpp
    dialects/responses_request.cpp
    dialects/sampling_fields.cpp
    dialects/tool_list.cpp
    generation.cpp
    http_server.cpp
    metrics.cpp
    request_json.cpp
    routes.cpp
    server.cpp
  LINKS outrider_chat)
target_include_directories(outrider_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
target_link_libraries(outrider_server
  PRIVATE Boost::headers PkgConfig::PROMETHEUS nlohmann_json::nlohmann_json spdlog::spdlog)
set_source_files_properties(http_server.cpp PROPERTIES COMPILE_DEFINITIONS BOOST_ASIO_NO_DEPRECATED)
