#include "chat/jinja/value.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace outrider::jinja {
namespace {

constexpr std::size_t kBytesPerValue = 24;

// Integers of over 64 bits may differ where their floats do not.
bool is_long_integer(const Value& value) {
  return value.is(Value::Type::Float) && value.spelling().size() > 2 &&
         value.spelling().find_first_of(".eE") == std::string_view::npos;
}

}  // namespace

struct Value::Real {
  double value = 0;
  std::string spelling;
};

struct Value::Sequence {
  List items;
  bool tuple = false;
  bool own = true;
  int depth = 0;
  std::size_t bytes = 0;
};

struct Value::Mapping {
  Entries entries;
  std::map<std::string, std::size_t, std::less<>> index;
  bool own = false;  // covers the keys too, which carry no marks
  int depth = 0;
  std::size_t bytes = 0;
};

void check_bytes(std::size_t bytes) {
  if (bytes > kMaxValueBytes) throw Error(fmt::format("a value is larger than {} MiB", kMaxValueBytes >> 20U));
}

template <Value::Type kType>
const auto& Value::get(std::string_view wanted) const {
  if (!is(kType)) throw Error(fmt::format("expected {}, not {}", wanted, type_name()));
  return std::get<static_cast<std::size_t>(kType)>(data_);
}

Value Value::none() { return Value(Data(std::in_place_type<std::nullptr_t>)); }
Value Value::boolean(bool value) { return Value(Data(value)); }
Value Value::integer(std::int64_t value) { return Value(Data(value)); }
Value Value::real(double value) { return spelled(value, {}); }
Value Value::dict(Entries entries) { return mapping(std::move(entries), false); }
Value Value::list(List items) { return sequence(std::move(items), false); }
Value Value::tuple(List items) { return sequence(std::move(items), true); }
Value Value::new_namespace() { return Value(Data(std::make_shared<Variables>())); }
Value Value::macro(const Statement& definition) { return Value(Data(&definition)); }

Value Value::spelled(double value, std::string spelling) {
  return Value(Data(std::make_shared<const Real>(Real{value, std::move(spelling)})));
}

Value Value::text(Text text) {
  check_bytes(text.str().size());
  return Value(Data(std::make_shared<const Text>(std::move(text))));
}

Value Value::sequence(List items, bool tuple) {
  Sequence made{.items = std::move(items), .tuple = tuple};
  for (const Value& item : made.items) {
    made.depth = std::max(made.depth, item.depth_as_part());
    made.bytes += item.bytes();
    made.own = made.own && item.is_own();
  }
  check_bytes(made.bytes);
  return Value(Data(std::make_shared<const Sequence>(std::move(made))));
}

Value Value::mapping(Entries entries, bool own) {
  Mapping made{.own = own};
  for (auto& [key, value] : entries) {
    made.depth = std::max(made.depth, value.depth_as_part());
    made.bytes += kBytesPerValue + key.size() + value.bytes();
    const auto [place, fresh] = made.index.emplace(key, made.entries.size());
    if (fresh) made.entries.emplace_back(std::move(key), Value());
    made.entries[place->second].second = std::move(value);
  }
  check_bytes(made.bytes);
  return Value(Data(std::make_shared<const Mapping>(std::move(made))));
}

int Value::depth_as_part() const {
  if (is(Type::Namespace)) throw Error("a namespace cannot be stored in another value");
  int depth = 0;
  if (is(Type::List)) depth = get<Type::List>("")->depth;
  if (is(Type::Dict)) depth = get<Type::Dict>("")->depth;
  if (depth >= kMaxValueDepth) throw Error(fmt::format("a value is nested more than {} deep", kMaxValueDepth));
  return depth + 1;
}

bool Value::is_own() const {
  if (is(Type::String)) return as_text().is_own();
  if (is(Type::List)) return get<Type::List>("")->own;
  return is(Type::Dict) ? get<Type::Dict>("")->own : !is(Type::Namespace);
}

Value Value::as_own() const {
  if (is_own() || is(Type::Namespace)) return *this;
  if (is(Type::String)) return text(Text::own(as_string()));
  if (is(Type::List)) {
    List items = as_list();
    for (Value& item : items) item = item.as_own();
    return sequence(std::move(items), is_tuple());
  }
  Entries entries = as_dict();
  for (auto& entry : entries) entry.second = entry.second.as_own();
  return mapping(std::move(entries), true);
}

std::size_t Value::bytes() const {
  if (is(Type::Float)) return kBytesPerValue + spelling().size();
  if (is(Type::String))
    return kBytesPerValue + as_string().size() + (as_text().own_spans().size() * sizeof(Text::Span));
  if (is(Type::List)) return kBytesPerValue + get<Type::List>("")->bytes;
  if (is(Type::Dict)) return kBytesPerValue + get<Type::Dict>("")->bytes;
  return kBytesPerValue;
}

bool Value::is_tuple() const { return is(Type::List) && get<Type::List>("")->tuple; }

std::string_view Value::type_name() const {
  constexpr std::array kNames{"an undefined value", "none",   "a boolean", "an integer",  "a float",
                              "a string",           "a list", "a mapping", "a namespace", "a macro"};
  return kNames[data_.index()];
}

bool Value::truthy() const {
  if (is_number()) return as_float() != 0;
  if (is(Type::String)) return !as_string().empty();
  if (is(Type::List)) return !as_list().empty();
  if (is(Type::Dict)) return !as_dict().empty();
  return is(Type::Namespace) || is(Type::Macro);
}

std::int64_t Value::as_int() const {
  return is(Type::Bool) ? static_cast<std::int64_t>(get<Type::Bool>("")) : get<Type::Int>("an integer");
}

double Value::as_float() const {
  return is_integral() ? static_cast<double>(as_int()) : get<Type::Float>("a number")->value;
}
std::string_view Value::spelling() const { return get<Type::Float>("a float")->spelling; }
const Text& Value::as_text() const { return *get<Type::String>("a string"); }
const List& Value::as_list() const { return get<Type::List>("a list")->items; }
const Entries& Value::as_dict() const { return get<Type::Dict>("a mapping")->entries; }
const Statement& Value::as_macro() const { return *get<Type::Macro>("a macro"); }

Value Value::member(std::string_view key) const {
  if (is(Type::Dict)) {
    const Mapping& mapping = *get<Type::Dict>("");
    const auto found = mapping.index.find(key);
    return found == mapping.index.end() ? Value() : mapping.entries[found->second].second;
  }
  if (!is(Type::Namespace)) return {};
  const Variables& variables = *get<Type::Namespace>("");
  const auto found = variables.find(key);
  return found == variables.end() ? Value() : found->second;
}

bool Value::has_key(std::string_view key) const { return get<Type::Dict>("a mapping")->index.contains(key); }

void Value::assign(const std::string& key, const Value& value) const {
  if (value.is(Type::Namespace)) throw Error("a namespace cannot be stored in another value");
  (*get<Type::Namespace>("a namespace"))[key] = value;
}

bool operator==(const Value& a, const Value& b) {
  using Type = Value::Type;
  if (a.is_integral() && b.is_integral()) return a.as_int() == b.as_int();
  if (is_long_integer(a) && is_long_integer(b)) return a.spelling() == b.spelling();
  if (a.is_number() && b.is_number()) return a.as_float() == b.as_float();
  if (a.type() != b.type()) return false;
  if (a.is(Type::String)) return a.as_string() == b.as_string();
  if (a.is(Type::List)) return a.is_tuple() == b.is_tuple() && a.as_list() == b.as_list();
  if (!a.is(Type::Dict)) return a.data_ == b.data_;
  return a.as_dict().size() == b.as_dict().size() && std::ranges::all_of(a.as_dict(), [&](const auto& entry) {
           return b.has_key(entry.first) && b.member(entry.first) == entry.second;
         });
}

}  // namespace outrider::jinja
