#include "chat/jinja/strings.h"

#include <utf8proc.h>

#include <array>
#include <cstring>
#include <set>

#include "chat/jinja/value.h"

namespace outrider::jinja {
namespace {

bool is_continuation(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80; }

std::string_view last_character(std::string_view text) {
  std::size_t at = text.size() - 1;
  while (at > 0 && is_continuation(text[at])) --at;
  return text.substr(at);
}

bool is_space(std::string_view character) {
  const std::int32_t c = point_of(character);
  return (c >= 9 && c <= 13) || (c >= 0x1C && c <= 0x20) || c == 0x85 || c == 0xA0 || c == 0x1680 ||
         (c >= 0x2000 && c <= 0x200A) || c == 0x2028 || c == 0x2029 || c == 0x202F || c == 0x205F || c == 0x3000;
}

auto stripped_by(std::optional<std::string_view> characters) {
  std::set<std::string_view> listed;
  for (std::string_view rest = characters.value_or(""); !rest.empty();) {
    rest.remove_prefix(listed.insert(first_character(rest)).first->size());
  }
  return [listed = std::move(listed), spaces = !characters](std::string_view character) {
    return spaces ? is_space(character) : listed.contains(character);
  };
}

std::string map_characters(std::string_view text, utf8proc_int32_t (*change)(utf8proc_int32_t)) {
  std::string out;
  while (!text.empty()) {
    const std::string_view character = first_character(text);
    const std::int32_t point = point_of(character);
    if (point < 0) {
      out += character;
    } else {
      append_character(out, change(point));
    }
    text.remove_prefix(character.size());
  }
  return out;
}

std::vector<std::string_view> split_at_spaces(std::string_view text, std::int64_t limit) {
  std::vector<std::string_view> words;
  for (text = strip_left(text); !text.empty(); text = strip_left(text.substr(words.back().size()))) {
    std::size_t end = std::ssize(words) == limit ? text.size() : 0;
    while (end < text.size() && !is_space(first_character(text.substr(end)))) {
      end += first_character(text.substr(end)).size();
    }
    words.push_back(text.substr(0, end));
    check_bytes(words.size() * sizeof(Value));
  }
  return words;
}

}  // namespace

std::string_view first_character(std::string_view text) {
  std::size_t end = 1;
  while (end < text.size() && is_continuation(text[end])) ++end;
  return text.substr(0, end);
}

std::int32_t point_of(std::string_view character) {
  utf8proc_int32_t point = -1;
  utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(character.data()), std::ssize(character), &point);
  return point;
}

std::int64_t count_characters(std::string_view text) {
  std::int64_t count = 0;
  for (; !text.empty(); ++count) text.remove_prefix(first_character(text).size());
  return count;
}

void append_character(std::string& out, std::int32_t point) {
  if (!utf8proc_codepoint_valid(point)) throw Error("an escape names no Unicode character");
  std::array<utf8proc_uint8_t, 4> bytes{};
  out.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(point, bytes.data()));
}

std::string_view strip_left(std::string_view text, std::optional<std::string_view> characters) {
  const auto stripped = stripped_by(characters);
  while (!text.empty() && stripped(first_character(text))) text.remove_prefix(first_character(text).size());
  return text;
}

std::string_view strip_right(std::string_view text, std::optional<std::string_view> characters) {
  const auto stripped = stripped_by(characters);
  while (!text.empty() && stripped(last_character(text))) text.remove_suffix(last_character(text).size());
  return text;
}

std::string_view strip(std::string_view text, std::optional<std::string_view> characters) {
  return strip_right(strip_left(text, characters), characters);
}

std::size_t find(std::string_view text, std::string_view part, std::size_t from) {
  if (part.empty()) return from;
  if (from >= text.size()) return std::string_view::npos;
  const void* found = memmem(text.data() + from, text.size() - from, part.data(), part.size());
  return found == nullptr ? std::string_view::npos : static_cast<const char*>(found) - text.data();
}

std::vector<std::string_view> split(std::string_view text, std::optional<std::string_view> separator,
                                    std::int64_t limit) {
  if (!separator) return split_at_spaces(text, limit);
  if (separator->empty()) throw Error("the separator is empty");
  std::vector<std::string_view> parts;
  while (std::ssize(parts) != limit) {
    const std::size_t at = find(text, *separator);
    if (at == std::string_view::npos) break;
    parts.push_back(text.substr(0, at));
    text.remove_prefix(at + separator->size());
    check_bytes(parts.size() * sizeof(Value));
  }
  parts.push_back(text);
  return parts;
}

std::string replace(std::string_view text, std::string_view old, std::string_view with, std::int64_t limit) {
  const std::vector<std::string_view> parts = split(text, old, limit);
  check_bytes((parts.size() - 1) * with.size());
  std::string out(parts[0]);
  for (std::size_t i = 1; i < parts.size(); ++i) out.append(with).append(parts[i]);
  return out;
}

std::string to_upper(std::string_view text) { return map_characters(text, utf8proc_toupper); }
std::string to_lower(std::string_view text) { return map_characters(text, utf8proc_tolower); }

}  // namespace outrider::jinja
