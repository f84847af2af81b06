outrider_room(chat
  SOURCES
    chat_format.cpp chat_settings.cpp generation_config.cpp infill_prompt.cpp reply_parser.cpp schema.cpp token_rules.cpp
    grammar/branches.cpp grammar/budget.cpp grammar/characters.cpp grammar/decimal.cpp grammar/dfa.cpp
    grammar/gbnf.cpp grammar/gbnf_matcher.cpp grammar/gbnf_parser.cpp grammar/gbnf_reader.cpp
    grammar/matcher.cpp grammar/negation.cpp grammar/number_rule.cpp grammar/pattern.cpp grammar/reader.cpp
    grammar/regex.cpp grammar/reply_constraint.cpp grammar/reply_rules.cpp grammar/schema_compiler.cpp
    grammar/schema_reader.cpp grammar/spelling.cpp grammar/string_formats.cpp grammar/text_cursor.cpp
    grammar/token_index.cpp
    jinja/builtins.cpp jinja/expression_parser.cpp jinja/filters.cpp jinja/lexer.cpp jinja/operators.cpp
    jinja/parse_json.cpp jinja/print.cpp jinja/strings.cpp jinja/syntax.cpp jinja/template.cpp jinja/text.cpp
    jinja/value.cpp
    prompt/arguments.cpp prompt/branch_points.cpp prompt/prompt_tokens.cpp prompt/prompt_writer.cpp prompt/repair.cpp
    prompt/images.cpp prompt/thinking.cpp
    reply/argument_writer.cpp reply/call_tags.cpp reply/call_writer.cpp reply/constrained_call.cpp reply/free_call.cpp
    reply/literal.cpp reply/splitter.cpp reply/stop_matcher.cpp reply/value_bounds.cpp reply/value_end.cpp
  LINKS outrider_checkpoint outrider_images outrider_text)
