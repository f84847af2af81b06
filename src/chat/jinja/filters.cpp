#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>

#include "chat/jinja/builtins.h"
#include "chat/jinja/operators.h"
#include "chat/jinja/print.h"
#include "chat/jinja/strings.h"

namespace outrider::jinja {
namespace {

using Type = Value::Type;

std::int64_t length(const Value& value) {
  if (value.is(Type::String)) return count_characters(value.as_string());
  return value.is(Type::Dict) ? std::ssize(value.as_dict()) : std::ssize(elements_of(value).as_list());
}

// A path is keys joined by dots.
Value follow(Value value, const Value& path) {
  if (path.is(Type::Undefined)) return value;
  if (!path.is(Type::String)) return item_of(value, path);
  for (const std::string_view key : split(path.as_string(), "."))
    value = item_of(value, Value::string(std::string(key)));
  return value;
}

std::string indentation(const Value& width) {
  return width.is(Type::String) ? width.as_string() : apply_operator("*", Value::string(" "), width).as_string();
}

// transformers replaces jinja2's filter with json.dumps.
Value json_filter(const Arguments& arguments) {
  JsonStyle style{.sort_keys = argument(arguments, 4, "sort_keys").truthy(),
                  .ensure_ascii = argument(arguments, 1, "ensure_ascii").truthy()};
  if (const Value indent = argument(arguments, 2, "indent", Value::none()); !indent.is(Type::None)) {
    style.indent = indentation(indent);
    style.item_separator.assign(1, ',');
  }
  if (const Value separators = argument(arguments, 3, "separators"); separators.truthy()) {
    style.item_separator = item_of(separators, Value::integer(0)).as_string();
    style.key_separator = item_of(separators, Value::integer(1)).as_string();
  }
  return Value::string(to_json(arguments.positional[0], style));
}

Value indent(const Arguments& arguments) {
  const Text prefix(indentation(argument(arguments, 1, "width", Value::integer(4))));
  const bool blank = argument(arguments, 3, "blank").truthy();
  const Text& text = arguments.positional[0].as_text();
  const std::vector<std::string_view> lines = split(text.str(), "\n");
  Text out = argument(arguments, 2, "first").truthy() ? prefix : Text();
  out.append(text, lines[0]);
  for (std::size_t i = 1; i < lines.size(); ++i) {
    out.append(Text("\n"));
    if (blank || !lines[i].empty()) out.append(prefix);
    out.append(text, lines[i]);
  }
  return Value::text(std::move(out));
}

std::optional<double> to_number(const Value& value) {
  if (value.is_number()) return value.as_float();
  if (!value.is(Type::String)) return std::nullopt;
  const std::string_view text = strip(value.as_string());
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

Value convert(bool whole, const Arguments& arguments) {
  const Value& subject = arguments.positional[0];
  if (whole && subject.is_integral()) return Value::integer(subject.as_int());
  const std::optional<double> number = to_number(subject);
  if (number && !whole) return Value::real(*number);
  if (number && std::abs(*number) < 0x1p63) return Value::integer(static_cast<std::int64_t>(*number));
  return argument(arguments, 1, "default", whole ? Value::integer(0) : Value::real(0));
}

Value join(const List& items, const Arguments& arguments) {
  const Value separator = to_string_value(argument(arguments, 1, "d"));
  const Value path = argument(arguments, 2, "attribute");
  Text out;
  for (const Value& item : items) {
    if (&item != items.data()) out.append(separator.as_text());
    out.append(to_string_value(follow(item, path)).as_text());
  }
  return Value::text(std::move(out));
}

// The arguments of the filter or test that is named at `position`, for one item.
Arguments forwarded(const Arguments& arguments, std::size_t position, const Value& item) {
  Arguments inner{.positional = {item}, .named = arguments.named};
  inner.positional.insert(inner.positional.end(), arguments.positional.begin() + static_cast<int>(position) + 1,
                          arguments.positional.end());
  return inner;
}

Value select(const List& items, const Arguments& arguments, bool keep, bool by_attribute) {
  const std::size_t test = by_attribute ? 2 : 1;
  List kept;
  for (const Value& item : items) {
    const Value subject = by_attribute ? follow(item, argument(arguments, 1, "")) : item;
    const bool passed = arguments.positional.size() > test
                            ? call_test(arguments.positional[test].as_string(), forwarded(arguments, test, subject))
                            : subject.truthy();
    if (passed == keep) kept.push_back(item);
  }
  return Value::list(std::move(kept));
}

Value map(const List& items, const Arguments& arguments) {
  const Value filter = argument(arguments, 1, "");
  if (filter == Value::string("map")) throw Error("map cannot apply itself");
  List mapped;
  std::size_t bytes = 0;
  for (const Value& item : items) {
    if (filter.is(Type::Undefined)) {
      const Value found = follow(item, argument(arguments, 1, "attribute"));
      mapped.push_back(found.is(Type::Undefined) ? argument(arguments, 1, "default") : found);
    } else {
      mapped.push_back(call_filter(filter.as_string(), forwarded(arguments, 1, item)));
    }
    check_bytes(bytes += mapped.back().bytes());
  }
  return Value::list(std::move(mapped));
}

Value sorted(const List& items, const Value& path, bool reverse, bool case_sensitive) {
  std::vector<std::pair<Value, Value>> keyed;
  for (const Value& item : items) {
    const Value key = follow(item, path);
    keyed.emplace_back(key.is(Type::String) && !case_sensitive ? Value::string(to_lower(key.as_string())) : key, item);
  }
  std::ranges::stable_sort(
      keyed, [&](const auto& a, const auto& b) { return reverse ? less(b.first, a.first) : less(a.first, b.first); });
  List out;
  for (auto& entry : keyed) out.push_back(std::move(entry.second));
  return Value::list(std::move(out));
}

std::optional<Value> sequence_filter(std::string_view name, const Arguments& arguments) {
  const Value& subject = arguments.positional[0];
  const auto items = [&] { return List(elements_of(subject).as_list()); };
  if (name == "list") return Value::list(items());
  if (name == "first" || name == "last") return item_of(elements_of(subject), Value::integer(name == "last" ? -1 : 0));
  if (name == "join") return join(items(), arguments);
  if (name == "map") return map(items(), arguments);
  if (name == "select" || name == "reject" || name == "selectattr" || name == "rejectattr") {
    return select(items(), arguments, name.starts_with("select"), name.ends_with("attr"));
  }
  if (name == "reverse") {
    return slice_of(subject.is(Type::String) ? subject : elements_of(subject), Value::none(), Value::none(),
                    Value::integer(-1));
  }
  if (name == "sort") {
    return sorted(items(), argument(arguments, 3, "attribute"), argument(arguments, 1, "reverse").truthy(),
                  argument(arguments, 2, "case_sensitive").truthy());
  }
  if (name == "dictsort") {
    const bool by_value = argument(arguments, 2, "by") == Value::string("value");
    return sorted(call_method("items", arguments).as_list(), Value::integer(by_value ? 1 : 0),
                  argument(arguments, 3, "reverse").truthy(), argument(arguments, 1, "case_sensitive").truthy());
  }
  return std::nullopt;
}

}  // namespace

Value call_filter(std::string_view name, const Arguments& arguments) {
  const Value& subject = arguments.positional[0];
  if (name == "string" || name == "safe") return to_string_value(subject);
  if (name == "length" || name == "count") return Value::integer(length(subject));
  if (name == "tojson") return json_filter(arguments);
  if (name == "items") return subject.is(Type::Undefined) ? Value::list({}) : call_method(name, arguments);
  if (name == "indent") return indent(arguments);
  if (name == "int" || name == "float") return convert(name == "int", arguments);
  if (name == "abs") return apply_operator(subject.as_float() < 0 ? "-" : "+", Value::integer(0), subject);
  if (name == "default" || name == "d") {
    const bool absent = argument(arguments, 2, "boolean").truthy() ? !subject.truthy() : subject.is(Type::Undefined);
    return absent ? argument(arguments, 1, "default_value", Value::string("")) : subject;
  }
  if (name == "trim" || name == "upper" || name == "lower" || name == "capitalize" || name == "replace") {
    Arguments on_text = arguments;
    on_text.positional[0] = to_string_value(subject);
    return call_method(name == "trim" ? "strip" : name, on_text);
  }
  if (std::optional<Value> result = sequence_filter(name, arguments)) return *result;
  throw Error(fmt::format("the filter '{:.40}' is not supported", name));
}

}  // namespace outrider::jinja
