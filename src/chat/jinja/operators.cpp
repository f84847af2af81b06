#include "chat/jinja/operators.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "chat/jinja/print.h"
#include "chat/jinja/strings.h"

namespace outrider::jinja {
namespace {

using Type = Value::Type;

Value list_like(const Value& model, List items) {
  return model.is_tuple() ? Value::tuple(std::move(items)) : Value::list(std::move(items));
}

Value concatenate(const Text& left, const Text& right) {
  Text both = left;
  both.append(right);
  return Value::text(std::move(both));
}

bool contains(const Value& container, const Value& part) {
  if (container.is(Type::String)) return find(container.as_string(), part.as_string()) != std::string_view::npos;
  if (container.is(Type::Dict)) return part.is(Type::String) && container.has_key(part.as_string());
  return !container.is(Type::Undefined) && std::ranges::count(container.as_list(), part) > 0;
}

Value repeat(const Value& sequence, std::int64_t count) {
  if (!sequence.truthy() || count < 0) count = 0;
  check_bytes(count);
  if (sequence.is(Type::String)) {
    check_bytes(count * sequence.as_string().size());
    Text text;
    for (; count > 0; --count) text.append(sequence.as_text());
    return Value::text(std::move(text));
  }
  check_bytes(count * sequence.bytes());
  List items;
  for (; count > 0; --count) items.insert(items.end(), sequence.as_list().begin(), sequence.as_list().end());
  return list_like(sequence, std::move(items));
}

Value integer_arithmetic(std::string_view name, std::int64_t a, std::int64_t b) {
  std::int64_t result = 1;
  bool overflow = false;
  if (name == "+") {
    overflow = __builtin_add_overflow(a, b, &result);
  } else if (name == "-") {
    overflow = __builtin_sub_overflow(a, b, &result);
  } else if (name == "*") {
    overflow = __builtin_mul_overflow(a, b, &result);
  } else if (name == "**") {
    // Past 64 factors, only the parity matters to a power that does not overflow.
    for (b = std::min(b, 64 + (b % 2)); b > 0 && !overflow; --b) overflow = __builtin_mul_overflow(result, a, &result);
  } else if (a == std::numeric_limits<std::int64_t>::min() && b == -1) {
    overflow = true;
  } else {
    const std::int64_t borrow = a % b != 0 && (a < 0) != (b < 0) ? 1 : 0;
    result = name == "//" ? (a / b) - borrow : (a % b) + (borrow * b);
  }
  if (overflow) throw Error("an integer is out of range");
  return Value::integer(result);
}

Value arithmetic(std::string_view name, const Value& left, const Value& right) {
  const double a = left.as_float();
  const double b = right.as_float();
  if (b == 0 && (name == "/" || name == "//" || name == "%")) throw Error("division by zero");
  if (left.is_integral() && right.is_integral() && name != "/" && (name != "**" || b >= 0)) {
    return integer_arithmetic(name, left.as_int(), right.as_int());
  }
  if (name == "+") return Value::real(a + b);
  if (name == "-") return Value::real(a - b);
  if (name == "*") return Value::real(a * b);
  if (name == "/") return Value::real(a / b);
  if (name == "**") return Value::real(std::pow(a, b));
  return Value::real(name == "//" ? std::floor(a / b) : a - (b * std::floor(a / b)));
}

}  // namespace

bool less(const Value& left, const Value& right) {
  if (left.is(Type::String)) return left.as_string() < right.as_string();
  if (left.is_integral() && right.is_integral()) return left.as_int() < right.as_int();
  if (!left.is(Type::List)) return left.as_float() < right.as_float();
  const auto [a, b] = std::ranges::mismatch(left.as_list(), right.as_list());
  return b != right.as_list().end() && (a == left.as_list().end() || less(*a, *b));
}

Value apply_operator(std::string_view name, const Value& left, const Value& right) {
  if (name == "==") return Value::boolean(left == right);
  if (name == "!=") return Value::boolean(left != right);
  if (name == "<") return Value::boolean(less(left, right));
  if (name == ">") return Value::boolean(less(right, left));
  if (name == "<=") return Value::boolean(!less(right, left));
  if (name == ">=") return Value::boolean(!less(left, right));
  if (name == "in") return Value::boolean(contains(right, left));
  if (name == "~") return concatenate(to_string_value(left).as_text(), to_string_value(right).as_text());
  if (name == "+" && left.is(Type::String)) return concatenate(left.as_text(), right.as_text());
  if (name == "+" && left.is(Type::List)) {
    List items = left.as_list();
    items.insert(items.end(), right.as_list().begin(), right.as_list().end());
    return list_like(left, std::move(items));
  }
  if (name == "*" && (left.is(Type::String) || left.is(Type::List))) return repeat(left, right.as_int());
  if (name == "*" && (right.is(Type::String) || right.is(Type::List))) return repeat(right, left.as_int());
  return arithmetic(name, left, right);
}

Value item_of(const Value& object, const Value& key) {
  if (object.is(Type::Undefined)) throw Error(fmt::format("an undefined value has no '{:.40}'", to_text(key)));
  if (key.is(Type::String)) return object.member(key.as_string());
  if (!key.is_integral() || !(object.is(Type::String) || object.is(Type::List))) return {};
  const Value elements = elements_of(object);
  const List& items = elements.as_list();
  const std::int64_t index = key.as_int() < 0 ? key.as_int() + std::ssize(items) : key.as_int();
  return index >= 0 && index < std::ssize(items) ? items[index] : Value();
}

Value slice_of(const Value& object, const Value& start, const Value& stop, const Value& step) {
  std::vector<std::string_view> characters;
  if (object.is(Type::String)) {
    for (std::string_view rest = object.as_string(); !rest.empty(); rest.remove_prefix(characters.back().size())) {
      characters.push_back(first_character(rest));
      check_bytes(characters.size() * sizeof(std::string_view));
    }
  }
  const std::int64_t size = object.is(Type::String) ? std::ssize(characters) : std::ssize(object.as_list());
  const std::int64_t stride = step.is(Type::None) ? 1 : std::clamp(step.as_int(), -size - 1, size + 1);
  if (stride == 0) throw Error("a slice's step is zero");
  const std::int64_t low = stride > 0 ? 0 : -1;
  const std::int64_t high = low + size;
  const auto position = [&](const Value& bound, std::int64_t absent) {
    if (bound.is(Type::None)) return absent;
    return std::clamp(bound.as_int() < 0 ? bound.as_int() + size : bound.as_int(), low, high);
  };
  const std::int64_t end = position(stop, stride > 0 ? high : low);
  Text text;
  List items;
  for (std::int64_t i = position(start, stride > 0 ? low : high); stride > 0 ? i < end : i > end; i += stride) {
    if (object.is(Type::String)) {
      text.append(object.as_text(), characters[i]);
    } else {
      items.push_back(object.as_list()[i]);
    }
  }
  return object.is(Type::String) ? Value::text(std::move(text)) : list_like(object, std::move(items));
}

Value elements_of(const Value& value) {
  if (value.is(Type::List)) return value;
  List items;
  if (value.is(Type::Dict)) {
    for (const auto& entry : value.as_dict()) {
      items.push_back(Value::text(value.is_own() ? Text::own(entry.first) : Text(entry.first)));
    }
  } else if (value.is(Type::String)) {
    check_bytes(value.as_string().size() * 4 * sizeof(Value));
    for (std::string_view rest = value.as_string(); !rest.empty(); rest.remove_prefix(first_character(rest).size())) {
      items.push_back(Value::text(value.as_text().slice(first_character(rest))));
    }
  } else if (!value.is(Type::Undefined)) {
    throw Error(fmt::format("cannot iterate over {}", value.type_name()));
  }
  return Value::list(std::move(items));
}

}  // namespace outrider::jinja
