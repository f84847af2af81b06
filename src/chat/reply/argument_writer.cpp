#include "chat/reply/argument_writer.h"

#include "chat/jinja/parse_json.h"
#include "chat/jinja/print.h"
#include "chat/jinja/strings.h"
#include "chat/reply/literal.h"
#include "text/utf8.h"

namespace outrider {
namespace {

using jinja::Value;

constexpr std::string_view kJsonSpaces = " \t\r\n";
constexpr std::size_t kLongestWord = 16;  // "False", with some room for spaces

}  // namespace

bool ArgumentWriter::may_convert() const {
  if ((types_ & ~kJsonString) == 0) return false;
  if ((types_ & kJsonString) == 0) return true;
  const std::size_t first = held_.find_first_not_of(kJsonSpaces);
  const char c = first == std::string::npos ? ' ' : held_[first];
  if (c == '{' || c == '[') return (types_ & (c == '{' ? kJsonObject : kJsonArray)) != 0;
  if (c != '-' && (c < '0' || c > '9')) return held_.size() <= kLongestWord;
  return (types_ & kJsonNumber) != 0 && held_.find_first_not_of("0123456789-+.eE \t\r\n") == std::string::npos;
}

std::string ArgumentWriter::push(std::string_view text) {
  held_ += text;
  if (!is_string_ && may_convert()) return {};
  std::string json = std::exchange(is_string_, true) ? "" : "\"";
  jinja::append_json_escaped(json, std::exchange(held_, {}));
  return json;
}

// Valid JSON stays as it is, so that the call renders to the same tokens when it comes back. Where a string would do,
// only the plainest of Python's literals count as anything else.
std::optional<std::string> ArgumentWriter::convert(std::string_view text) const {
  const bool may_be_string = (types_ & kJsonString) != 0;
  text = jinja::strip(text, kJsonSpaces);
  std::string json(text);
  replace_lone_surrogates(json);
  Value value = jinja::try_parse_json(json);
  if (value.is(Value::Type::Undefined)) {
    const bool plain =
        text.starts_with('[') || text.starts_with('{') || text == "True" || text == "False" || text == "None";
    const std::optional<Literal> literal = plain || !may_be_string ? read_literal(text, !may_be_string) : std::nullopt;
    if (!literal || literal->length < text.size()) return std::nullopt;
    json = literal->json;
    value = jinja::try_parse_json(json);
  }
  // The model has put quotes round something that is no string.
  if (value.is(Value::Type::String) && !may_be_string) return convert(value.as_string());
  return (type_of(value) & (judge_ ? kJsonAny : types_) & ~kJsonString) != 0 ? std::optional(json) : std::nullopt;
}

std::string ArgumentWriter::finish() {
  if (is_string_) return "\"";
  const std::optional<std::string> json = !judge_ || judge_(held_) ? convert(held_) : std::nullopt;
  return json ? *json : jinja::to_json(Value::string(held_));
}

}  // namespace outrider
