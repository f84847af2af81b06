include(${PROJECT_SOURCE_DIR}/cmake/xgrammar.cmake)

outrider_room(chat
  SOURCES
    chat_format.cpp chat_settings.cpp generation_config.cpp reply_parser.cpp schema.cpp token_rules.cpp
    grammar/enforceable_schema.cpp grammar/formats.cpp grammar/grammar.cpp grammar/reply_constraint.cpp
    grammar/reply_rules.cpp grammar/schema_algebra.cpp grammar/string_length.cpp grammar/string_pattern.cpp
    jinja/builtins.cpp jinja/expression_parser.cpp jinja/filters.cpp jinja/lexer.cpp jinja/operators.cpp
    jinja/parse_json.cpp jinja/print.cpp jinja/strings.cpp jinja/syntax.cpp jinja/template.cpp jinja/text.cpp
    jinja/value.cpp
    prompt/arguments.cpp prompt/branch_points.cpp prompt/prompt_tokens.cpp prompt/prompt_writer.cpp prompt/repair.cpp
    prompt/thinking.cpp
    reply/argument_writer.cpp reply/call_reader.cpp reply/splitter.cpp reply/stop_matcher.cpp
  LINKS outrider_model outrider_text)
target_link_libraries(outrider_chat PRIVATE xgrammar)
