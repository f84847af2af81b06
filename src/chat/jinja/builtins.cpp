#include "chat/jinja/builtins.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>

#include "chat/jinja/operators.h"
#include "chat/jinja/print.h"
#include "chat/jinja/strings.h"

namespace outrider::jinja {
namespace {

using Type = Value::Type;
constexpr std::size_t kMaxRange = 100'000;  // as in jinja2's sandbox

std::optional<std::string_view> optional_text(const Value& value) {
  if (value.is(Type::Undefined) || value.is(Type::None)) return std::nullopt;
  return value.as_string();
}

bool has_affix(std::string_view text, const Value& affixes, bool at_start) {
  return std::ranges::any_of(affixes.is_tuple() ? affixes.as_list() : List{affixes}, [&](const Value& affix) {
    return at_start ? text.starts_with(affix.as_string()) : text.ends_with(affix.as_string());
  });
}

Value string_method(std::string_view name, const Text& marked, const Arguments& arguments) {
  const std::string_view text = marked.str();
  const auto text_value = [&](std::string_view part) { return Value::text(marked.slice(part)); };
  const Value first = argument(arguments, 1, "sep");
  if (name == "strip") return text_value(strip(text, optional_text(first)));
  if (name == "lstrip") return text_value(strip_left(text, optional_text(first)));
  if (name == "rstrip") return text_value(strip_right(text, optional_text(first)));
  if (name == "startswith" || name == "endswith") return Value::boolean(has_affix(text, first, name == "startswith"));
  if (name == "upper") return Value::text(marked.map(to_upper));
  if (name == "lower") return Value::text(marked.map(to_lower));
  if (name == "join") return call_filter(name, {.positional = {first, arguments.positional[0]}});
  if (name == "count") return Value::integer(std::ssize(split(text, first.as_string())) - 1);
  if (name == "capitalize") {
    const std::string_view initial = first_character(text);
    return Value::text(
        marked.slice(initial).map(to_upper).append(marked.slice(text.substr(initial.size())).map(to_lower)));
  }
  if (name == "find") {
    const std::size_t at = find(text, first.as_string());
    return Value::integer(at == std::string_view::npos ? -1 : count_characters(text.substr(0, at)));
  }
  if (name == "replace") {
    return Value::text(marked.replace(first.as_string(), argument(arguments, 2, "new").as_text(),
                                      argument(arguments, 3, "count", Value::integer(-1)).as_int()));
  }
  if (name == "split") {
    const std::int64_t limit = argument(arguments, 2, "maxsplit", Value::integer(-1)).as_int();
    List parts;
    for (const std::string_view part : split(text, optional_text(first), limit)) parts.push_back(text_value(part));
    return Value::list(std::move(parts));
  }
  throw Error(fmt::format("the string method '{}' is not supported", name));
}

Value dict_method(std::string_view name, const Value& dict, const Arguments& arguments) {
  if (name == "keys") return elements_of(dict);
  if (name == "get") {
    const Value key = argument(arguments, 1, "key");
    const bool present = key.is(Type::String) && dict.has_key(key.as_string());
    return present ? dict.member(key.as_string()) : argument(arguments, 2, "default", Value::none());
  }
  if (name != "items" && name != "values") throw Error(fmt::format("the mapping method '{}' is not supported", name));
  List items;
  for (const auto& [key, value] : dict.as_dict()) {
    items.push_back(name == "values" ? value : Value::tuple({Value::string(key), value}));
  }
  return Value::list(std::move(items));
}

Value range(const List& bounds) {
  if (bounds.empty() || bounds.size() > 3) throw Error("range takes one to three arguments");
  const std::int64_t stop = bounds[bounds.size() > 1 ? 1 : 0].as_int();
  const std::int64_t step = bounds.size() > 2 ? bounds[2].as_int() : 1;
  if (step == 0) throw Error("a range's step is zero");
  List items;
  for (std::int64_t i = bounds.size() > 1 ? bounds[0].as_int() : 0; step > 0 ? i < stop : i > stop;) {
    if (items.size() == kMaxRange) throw Error(fmt::format("a range is longer than {}", kMaxRange));
    items.push_back(Value::integer(i));
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return Value::list(std::move(items));
}

}  // namespace

Value argument(const Arguments& arguments, std::size_t position, std::string_view name, const Value& fallback) {
  if (position < arguments.positional.size()) return arguments.positional[position];
  const auto found = std::ranges::find(arguments.named, name, &Entries::value_type::first);
  return found == arguments.named.end() ? fallback : found->second;
}

bool call_test(std::string_view name, const Arguments& arguments) {
  using Named = std::pair<std::string_view, Type>;
  constexpr std::array kTypes{Named{"undefined", Type::Undefined}, Named{"none", Type::None},
                              Named{"boolean", Type::Bool},        Named{"integer", Type::Int},
                              Named{"float", Type::Float},         Named{"string", Type::String},
                              Named{"mapping", Type::Dict}};
  using Alias = std::pair<std::string_view, std::string_view>;
  constexpr std::array kOperators{Alias{"eq", "=="}, Alias{"equalto", "=="}, Alias{"ne", "!="}, Alias{"lt", "<"},
                                  Alias{"le", "<="}, Alias{"gt", ">"},       Alias{"ge", ">="}, Alias{"in", "in"}};
  const Value& subject = arguments.positional[0];
  const Value other = argument(arguments, 1, "other");
  for (const auto& [test, type] : kTypes) {
    if (name == test) return subject.is(type);
  }
  for (const auto& [test, symbol] : kOperators) {
    if (name == test || name == symbol) return apply_operator(symbol, subject, other).truthy();
  }
  if (name == "defined") return !subject.is(Type::Undefined);
  if (name == "number") return subject.is_number();
  if (name == "true" || name == "false") return subject.is(Type::Bool) && subject.truthy() == (name == "true");
  if (name == "iterable" || name == "sequence") {
    return subject.is(Type::String) || subject.is(Type::List) || subject.is(Type::Dict) || subject.is(Type::Undefined);
  }
  if (name == "odd" || name == "even") return (subject.as_int() % 2 == 0) == (name == "even");
  if (name == "divisibleby") return !apply_operator("%", subject, other).truthy();
  if (name == "sameas") return subject.type() == other.type() && subject == other;
  throw Error(fmt::format("the test '{:.40}' is not supported", name));
}

Value call_method(std::string_view name, const Arguments& arguments) {
  const Value& object = arguments.positional[0];
  if (object.is(Type::String)) return string_method(name, object.as_text(), arguments);
  if (object.is(Type::Dict)) return dict_method(name, object, arguments);
  throw Error(fmt::format("{} has no method '{}'", object.type_name(), name));
}

Value call_function(std::string_view name, const Arguments& arguments) {
  if (name == "raise_exception") throw Error(to_text(argument(arguments, 0, "message")));
  if (name == "range") return range(arguments.positional);
  if (name != "dict" && name != "namespace") throw Error(fmt::format("the function '{}' is not defined", name));
  Entries entries = arguments.positional.empty() ? Entries() : arguments.positional[0].as_dict();
  entries.insert(entries.end(), arguments.named.begin(), arguments.named.end());
  if (name == "dict") return Value::dict(std::move(entries));
  Value made = Value::new_namespace();
  for (const auto& [key, value] : entries) made.assign(key, value);
  return made;
}

}  // namespace outrider::jinja
