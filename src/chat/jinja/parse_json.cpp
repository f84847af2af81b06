#include "chat/jinja/parse_json.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace outrider::jinja {
namespace {

// The library refuses a number that overflows its float, so that is the widest there is.
using WideJson =
    nlohmann::basic_json<std::map, std::vector, std::string, bool, std::int64_t, std::uint64_t, long double>;

// Receives nlohmann's SAX events.
class ValueBuilder {
 public:
  bool null() { return add(Value::none()); }
  bool boolean(bool value) { return add(Value::boolean(value)); }
  bool number_integer(std::int64_t value) {  // only for a number with a minus
    return add(value == 0 ? Value::spelled(0, "-0") : Value::integer(value));
  }
  bool number_unsigned(std::uint64_t value) {
    return add(std::in_range<std::int64_t>(value) ? Value::integer(static_cast<std::int64_t>(value))
                                                  : Value::spelled(static_cast<double>(value), std::to_string(value)));
  }
  bool number_float(long double value, const std::string& spelling) {
    return add(Value::spelled(static_cast<double>(value), spelling));
  }
  bool string(std::string& text) { return add(Value::string(std::move(text))); }
  static bool binary(WideJson::binary_t& /*bytes*/) { return false; }
  bool start_object(std::size_t /*size*/) { return open(); }
  bool start_array(std::size_t /*size*/) { return open(); }
  bool key(std::string& name) {
    open_.back().entries.emplace_back(std::move(name), Value());
    return true;
  }
  bool end_object() { return close(Value::dict(std::move(open_.back().entries))); }
  bool end_array() { return close(Value::list(std::move(open_.back().items))); }
  static bool parse_error(std::size_t position, const std::string& /*token*/, const std::exception& /*error*/) {
    throw Error(fmt::format("not valid JSON at byte {}", position));
  }

  [[nodiscard]] Value result() const { return open_.front().items.front(); }

 private:
  struct Container {
    List items;
    Entries entries;
  };

  bool add(Value value) {
    Container& parent = open_.back();
    (parent.entries.empty() ? parent.items.emplace_back() : parent.entries.back().second) = std::move(value);
    return true;
  }
  bool open() {
    if (open_.size() > kMaxJsonDepth) throw Error(fmt::format("nested more than {} deep", kMaxJsonDepth));
    open_.emplace_back();
    return true;
  }
  bool close(Value container) {
    open_.pop_back();
    return add(std::move(container));
  }

  std::vector<Container> open_{1};
};

}  // namespace

Value parse_json(std::string_view text) {
  // The library would take a zero byte for the end, and skip a byte order mark.
  if (text.find('\0') != std::string_view::npos || text.starts_with('\xEF')) throw Error("not valid JSON");
  ValueBuilder builder;
  WideJson::sax_parse(text, &builder);
  return builder.result();
}

Value try_parse_json(std::string_view text) {
  try {
    return parse_json(text);
  } catch (const Error&) {
    return {};
  }
}

}  // namespace outrider::jinja
