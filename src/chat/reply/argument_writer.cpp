#include "chat/reply/argument_writer.h"

#include <utility>

#include "chat/jinja/parse_json.h"
#include "chat/jinja/print.h"
#include "chat/jinja/strings.h"
#include "text/utf8.h"

namespace outrider {
namespace {

constexpr std::string_view kJsonSpaces = " \t\r\n";
constexpr std::size_t kLongestWord = 16;  // "False", with some room for spaces

}  // namespace

bool ArgumentWriter::may_convert() const {
  if ((types_ & ~kJsonString) == 0) return false;
  const std::size_t first = held_.find_first_not_of(kJsonSpaces);
  if (first == std::string::npos) return held_.size() <= kLongestWord;
  const char c = held_[first];
  if (c == '{' || c == '[') return (types_ & (c == '{' ? kJsonObject : kJsonArray)) != 0;
  if (c == '-' || (c >= '0' && c <= '9')) return (types_ & (kJsonInteger | kJsonFraction)) != 0;
  return held_.size() <= kLongestWord;
}

std::string ArgumentWriter::push(std::string_view text) {
  held_ += text;
  if (!is_string_ && may_convert()) return {};
  std::string json = std::exchange(is_string_, true) ? "" : "\"";
  jinja::append_json_escaped(json, std::exchange(held_, {}));
  return json;
}

std::string ArgumentWriter::finish() {
  if (is_string_) return "\"";
  std::string text(jinja::strip(held_, kJsonSpaces));
  replace_lone_surrogates(text);
  // Qwen3.5 writes these as Python does.
  if (text == "True") text = "true";
  if (text == "False") text = "false";
  if (text == "None") text = "null";
  if ((type_of(jinja::try_parse_json(text)) & types_ & ~kJsonString) != 0) return text;
  return jinja::to_json(jinja::Value::string(held_));
}

}  // namespace outrider
