#include "chat/prompt/arguments.h"

#include <string>
#include <vector>

#include "chat/jinja/parse_json.h"
#include "chat/jinja/print.h"
#include "chat/jinja/strings.h"

namespace outrider {
namespace {

using jinja::Value;

// The length of the string or other single character that valid JSON begins with.
std::size_t unit_length(std::string_view json) {
  std::size_t at = 0;
  if (json[0] == '"') {
    for (at = 1; json[at] != '"'; ++at) at += json[at] == '\\' ? 1 : 0;
  }
  return at + 1;
}

// Keys and values in turn, each with the whitespace around it.
std::vector<std::string_view> split_object(std::string_view json) {
  std::vector<std::string_view> parts;
  std::size_t start = 1;
  int depth = 0;
  for (std::size_t at = 0; at < json.size(); at += unit_length(json.substr(at))) {
    const char c = json[at];
    if (c == '{' || c == '[') ++depth;
    if (depth == 1 && (c == ':' || c == ',' || c == '}')) {
      parts.push_back(json.substr(start, at - start));
      start = at + 1;
    }
    if (c == '}' || c == ']') --depth;
  }
  return parts;
}

}  // namespace

Value template_arguments(std::string_view json) {
  json = jinja::strip(json);
  if (json.empty()) return Value::dict({});
  if (!jinja::try_parse_json(json).is(Value::Type::Dict)) {
    return Value::dict({{"arguments", Value::string(std::string(json))}});
  }
  // The reply parser writes `{"key": value` and leaves values as the model spaced them. A client that has written the
  // JSON anew has lost that spacing, and the template's own is the best guess at it.
  const std::vector<std::string_view> parts = split_object(json);
  const bool as_generated = parts.size() > 1 && parts[0].starts_with('"') && parts[1].starts_with(' ');
  jinja::Entries entries;
  for (std::size_t i = 0; i + 1 < parts.size(); i += 2) {
    const std::string_view text = jinja::strip(parts[i + 1]);
    Value value = jinja::parse_json(text);
    if (!value.is(Value::Type::String) && !value.is(Value::Type::Bool) && !value.is(Value::Type::None)) {
      value = Value::string(as_generated ? std::string(text) : jinja::to_json(value));
    }
    entries.emplace_back(jinja::parse_json(parts[i]).as_string(), std::move(value));
  }
  return Value::dict(std::move(entries));
}

}  // namespace outrider
