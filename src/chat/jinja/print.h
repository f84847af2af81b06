// Values as text.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "chat/jinja/value.h"

namespace outrider::jinja {

// Python's str().
std::string to_text(const Value& value);
// The same as a string value, which keeps the marks of the template's own text.
Value to_string_value(const Value& value);

struct JsonStyle {
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
  bool sort_keys = false;
  bool ensure_ascii = false;
};

// Python's json.dumps().
std::string to_json(const Value& value, const JsonStyle& style = {});
// Appends the inside of a JSON string. The text may be cut anywhere.
void append_json_escaped(std::string& out, std::string_view text);

}  // namespace outrider::jinja
