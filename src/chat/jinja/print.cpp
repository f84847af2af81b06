#include "chat/jinja/print.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "chat/jinja/strings.h"

namespace outrider::jinja {
namespace {

using Type = Value::Type;

std::string float_text(double value) {
  std::string text = fmt::format("{}", value);
  if (text.find_first_not_of("-0123456789") == std::string::npos) text += ".0";
  return text;
}

void append_quoted(std::string& out, std::string_view text) {
  const char quote = text.find('\'') != std::string_view::npos && text.find('"') == std::string_view::npos ? '"' : '\'';
  out += quote;
  for (const char c : text) {
    if (const std::size_t at = std::string_view("\n\r\t\\").find(c); at != std::string_view::npos) {
      out += {'\\', "nrt\\"[at]};
    } else if (c == quote) {
      out += {'\\', c};
    } else if (static_cast<unsigned char>(c) < 0x20 || c == 0x7F) {
      out += fmt::format("\\x{:02x}", static_cast<int>(c));
    } else {
      out += c;
    }
  }
  out += quote;
}

void append_repr(std::string& out, const Value& value) {
  std::string_view separator;
  if (value.is(Type::String)) {
    append_quoted(out, value.as_string());
  } else if (value.is(Type::List)) {
    out += value.is_tuple() ? '(' : '[';
    for (const Value& item : value.as_list()) {
      out += std::exchange(separator, ", ");
      append_repr(out, item);
    }
    if (value.is_tuple() && value.as_list().size() == 1) out += ',';
    out += value.is_tuple() ? ')' : ']';
  } else if (value.is(Type::Dict)) {
    out += '{';
    for (const auto& [key, item] : value.as_dict()) {
      out += std::exchange(separator, ", ");
      append_quoted(out, key);
      out += ": ";
      append_repr(out, item);
    }
    out += '}';
  } else {
    out += value.is(Type::Undefined) ? "Undefined" : to_text(value);
  }
}

std::string escape_non_ascii(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const std::string_view character = first_character(text);
    text.remove_prefix(character.size());
    const std::int32_t point = point_of(character);
    if (point < 0x7F) {
      out += character;
    } else if (point < 0x10000) {
      out += fmt::format("\\u{:04x}", point);
    } else {
      out += fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (point / 0x400), 0xDC00 + (point % 0x400));
    }
  }
  return out;
}

void append_json(std::string& out, const Value& value, const JsonStyle& style, int depth);

void append_json_container(std::string& out, const Value& value, const JsonStyle& style, int depth) {
  const auto break_line = [&](int level) {
    if (!style.indent) return;
    out += '\n';
    check_bytes(out.size() + (level * style.indent->size()));
    for (int i = 0; i < level; ++i) out += *style.indent;
  };
  std::string_view separator;
  const auto begin_item = [&] {
    out += std::exchange(separator, style.item_separator);
    break_line(depth + 1);
    check_bytes(out.size());
  };
  out += value.is(Type::List) ? '[' : '{';
  if (value.is(Type::List)) {
    for (const Value& item : value.as_list()) {
      begin_item();
      append_json(out, item, style, depth + 1);
    }
  } else {
    Entries entries = value.as_dict();
    if (style.sort_keys) std::ranges::sort(entries, {}, &Entries::value_type::first);
    for (const auto& [key, item] : entries) {
      begin_item();
      out += '"';
      append_json_escaped(out, key);
      out.append("\"").append(style.key_separator);
      append_json(out, item, style, depth + 1);
    }
  }
  if (value.truthy()) break_line(depth);
  out += value.is(Type::List) ? ']' : '}';
}

void append_json(std::string& out, const Value& value, const JsonStyle& style, int depth) {
  if (value.is(Type::None)) {
    out += "null";
  } else if (value.is(Type::Bool)) {
    out += value.truthy() ? "true" : "false";
  } else if (value.is_number() && (std::isfinite(value.as_float()) || !value.spelling().empty())) {
    out += to_text(value);
  } else if (value.is(Type::String)) {
    out += '"';
    append_json_escaped(out, value.as_string());
    out += '"';
  } else if (value.is(Type::List) || value.is(Type::Dict)) {
    append_json_container(out, value, style, depth);
  } else {
    throw Error(fmt::format("{} cannot be written as JSON", value.type_name()));
  }
}

}  // namespace

std::string to_text(const Value& value) {
  if (value.is(Type::String)) return value.as_string();
  if (value.is(Type::Undefined)) return "";
  if (value.is(Type::None)) return "None";
  if (value.is(Type::Bool)) return value.truthy() ? "True" : "False";
  if (value.is(Type::Int)) return std::to_string(value.as_int());
  if (value.is(Type::Float))
    return value.spelling().empty() ? float_text(value.as_float()) : std::string(value.spelling());
  if (!value.is(Type::List) && !value.is(Type::Dict)) throw Error(fmt::format("cannot print {}", value.type_name()));
  std::string out;
  append_repr(out, value);
  return out;
}

Value to_string_value(const Value& value) {
  if (value.is(Type::String)) return value;
  return Value::text(value.is_own() ? Text::own(to_text(value)) : Text(to_text(value)));
}

std::string to_json(const Value& value, const JsonStyle& style) {
  std::string out;
  append_json(out, value, style, 0);
  return style.ensure_ascii ? escape_non_ascii(out) : out;
}

void append_json_escaped(std::string& out, std::string_view text) {
  for (const char c : text) {
    if (static_cast<unsigned char>(c) >= 0x20 && c != '"' && c != '\\') {
      out += c;
    } else if (const std::size_t at = std::string_view("\"\\\n\r\t\b\f").find(c); at != std::string_view::npos) {
      out += {'\\', "\"\\nrtbf"[at]};
    } else {
      out += {'\\', 'u', '0', '0', "01"[c / 16], "0123456789abcdef"[c % 16]};
    }
  }
}

}  // namespace outrider::jinja
