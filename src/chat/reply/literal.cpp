#include "chat/reply/literal.h"

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <utility>

#include "chat/jinja/parse_json.h"
#include "chat/jinja/print.h"
#include "chat/jinja/strings.h"
#include "text/utf8.h"

namespace outrider {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

class LiteralReader {
 public:
  LiteralReader(std::string_view text, bool surely_json) : text_(text), rest_(text), surely_json_(surely_json) {}

  std::optional<Literal> read() {
    if (!read_value(0)) return std::nullopt;
    replace_lone_surrogates(json_);
    return Literal{.json = std::move(json_), .length = text_.size() - rest_.size()};
  }

 private:
  void skip_spaces() { rest_ = jinja::strip_left(rest_, " \t\r\n"); }

  bool skip(std::string_view prefix) {
    if (!rest_.starts_with(prefix)) return false;
    rest_.remove_prefix(prefix.size());
    return true;
  }

  std::string_view take_word() {
    const auto in_word = [](char c) {
      return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || std::string_view("_+-.").find(c) < 4;
    };
    const std::string_view word(rest_.begin(), std::ranges::find_if_not(rest_, in_word));
    rest_.remove_prefix(word.size());
    return word;
  }

  [[nodiscard]] bool at_quote() const { return rest_.starts_with('"') || rest_.starts_with('\''); }

  bool read_value(int depth) {
    skip_spaces();
    if (depth >= jinja::kMaxJsonDepth) return false;
    if (skip("{")) return read_container("}", depth);
    if (skip("[")) return read_container("]", depth);
    if (skip("(")) return read_container(")", depth);
    if (at_quote()) return read_string();
    const std::string word = jinja::to_lower(take_word());
    if (word != "true" && word != "false" && word != "null" && word != "none") return add_number(word);
    json_ += word == "none" ? "null" : word;
    return true;
  }

  // A leading zero is left alone, since it may be meant as a name or as octal.
  bool add_number(std::string word) {
    std::erase(word, '_');
    if (word.starts_with('+')) word.erase(0, 1);
    if (const std::size_t point = word.find('.'); point != std::string::npos && std::ranges::any_of(word, is_digit)) {
      if (point + 1 == word.size() || !is_digit(word[point + 1])) word.insert(point + 1, "0");
      if (point == 0 || !is_digit(word[point - 1])) word.insert(point, "0");
    }
    json_ += word;
    return jinja::try_parse_json(word).is_number();
  }

  bool read_key() {
    if (at_quote()) return read_string();
    const std::string_view word = take_word();
    json_.append("\"").append(word).append("\"");
    return !word.empty() && (surely_json_ || std::ranges::all_of(word, is_digit));
  }

  bool read_container(std::string_view closer, int depth) {
    const bool is_object = closer == "}";
    json_ += is_object ? '{' : '[';
    for (const char* separator = "";; separator = ", ") {
      skip_spaces();
      if (skip(closer)) break;
      json_ += separator;
      if (is_object) {
        if (!read_key()) return false;
        skip_spaces();
        if (!skip(":")) return false;
        json_ += ": ";
      }
      if (!read_value(depth + 1)) return false;
      skip_spaces();
      if (skip(closer) || (surely_json_ && (rest_.empty() || rest_.starts_with("</")))) break;
      if (!skip(",")) return false;
    }
    json_ += is_object ? '}' : ']';
    return true;
  }

  bool read_string() {
    const bool triple = rest_.starts_with(R"(""")") || rest_.starts_with("'''");
    const std::string_view quote = rest_.substr(0, triple ? 3 : 1);
    rest_.remove_prefix(quote.size());
    json_ += '"';
    while (!skip(quote)) {
      if (rest_.empty()) return false;
      if (skip("\\")) {
        read_escape();
      } else {
        jinja::append_json_escaped(json_, rest_.substr(0, 1));
        rest_.remove_prefix(1);
      }
    }
    json_ += '"';
    return true;
  }

  // As in Python, a backslash that escapes nothing stands for itself.
  void read_escape() {
    const char letter = rest_.empty() ? '\0' : rest_[0];
    const std::size_t length = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    const std::string_view digits = rest_.substr(std::min<std::size_t>(1, rest_.size()), length);
    std::uint32_t point = 0;
    if (length > 0 && digits.size() == length &&
        std::from_chars(digits.begin(), digits.end(), point, 16).ptr == digits.end() && point < 0x110000) {
      rest_.remove_prefix(1 + length);
      if (point > 0xFFFF) return jinja::append_character(json_, static_cast<std::int32_t>(point));
      json_.append(length == 2 ? "\\u00" : "\\u").append(digits.substr(length == 8 ? 4 : 0));
    } else if (std::string_view("\"\\/bfnrt'").find(letter) != std::string_view::npos) {
      json_.append(letter == '\'' ? "" : "\\").push_back(letter);
      rest_.remove_prefix(1);
    } else {
      json_ += "\\\\";
    }
  }

  std::string_view text_;
  std::string_view rest_;
  bool surely_json_;
  std::string json_;
};

}  // namespace

std::optional<Literal> read_literal(std::string_view text, bool surely_json) {
  return LiteralReader(text, surely_json).read();
}

}  // namespace outrider
