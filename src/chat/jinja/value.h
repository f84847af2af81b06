// The values of a template, which behave as Python's do.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "chat/jinja/text.h"

namespace outrider::jinja {

class Error : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

constexpr int kMaxValueDepth = 128;
constexpr std::size_t kMaxValueBytes = std::size_t{1} << 28U;

// Throws if a value of this size may not be made.
void check_bytes(std::size_t bytes);

class Value;
struct Statement;
using List = std::vector<Value>;
using Entries = std::vector<std::pair<std::string, Value>>;
using Variables = std::map<std::string, Value, std::less<>>;

// Cheap to copy. Only a namespace can change, and no value can hold one, so there are no cycles.
class Value {
 public:
  enum class Type : std::uint8_t { Undefined, None, Bool, Int, Float, String, List, Dict, Namespace, Macro };

  Value() = default;
  static Value none();
  static Value boolean(bool value);
  static Value integer(std::int64_t value);
  static Value real(double value);
  // A float that prints as it was written, such as 1.50 or an integer of over 64 bits.
  static Value spelled(double value, std::string spelling);
  static Value string(std::string bytes) { return text(Text(std::move(bytes))); }
  static Value text(Text text);
  static Value list(List items);
  static Value tuple(List items);
  static Value dict(Entries entries);  // a repeated key keeps its first place and its last value
  static Value new_namespace();
  static Value macro(const Statement& definition);

  [[nodiscard]] Type type() const { return static_cast<Type>(data_.index()); }
  [[nodiscard]] bool is(Type wanted) const { return type() == wanted; }
  [[nodiscard]] bool is_integral() const { return is(Type::Bool) || is(Type::Int); }
  [[nodiscard]] bool is_number() const { return is_integral() || is(Type::Float); }
  [[nodiscard]] bool is_tuple() const;
  [[nodiscard]] std::string_view type_name() const;
  [[nodiscard]] bool truthy() const;

  // Each throws if the value is of another type.
  [[nodiscard]] std::int64_t as_int() const;
  [[nodiscard]] double as_float() const;
  [[nodiscard]] std::string_view spelling() const;  // of a float; empty unless it was given one
  [[nodiscard]] const Text& as_text() const;
  [[nodiscard]] const std::string& as_string() const { return as_text().str(); }
  [[nodiscard]] const List& as_list() const;
  [[nodiscard]] const Entries& as_dict() const;
  [[nodiscard]] const Statement& as_macro() const;

  // Of a dict or a namespace; undefined if there is none.
  [[nodiscard]] Value member(std::string_view key) const;
  [[nodiscard]] bool has_key(std::string_view key) const;
  void assign(const std::string& key, const Value& value) const;

  // Whether all the text in it is the template's own (see Text), and a copy in which it is.
  [[nodiscard]] bool is_own() const;
  [[nodiscard]] Value as_own() const;

  // The size with all that it holds, a shared part counted each time.
  [[nodiscard]] std::size_t bytes() const;

  friend bool operator==(const Value& a, const Value& b);

 private:
  struct Real;
  struct Sequence;
  struct Mapping;
  using Data = std::variant<std::monostate, std::nullptr_t, bool, std::int64_t, std::shared_ptr<const Real>,
                            std::shared_ptr<const Text>, std::shared_ptr<const Sequence>,
                            std::shared_ptr<const Mapping>, std::shared_ptr<Variables>, const Statement*>;

  explicit Value(Data data) : data_(std::move(data)) {}
  static Value sequence(List items, bool tuple);
  static Value mapping(Entries entries, bool own);
  template <Type kType>
  const auto& get(std::string_view wanted) const;
  [[nodiscard]] int depth_as_part() const;

  Data data_;
};

}  // namespace outrider::jinja
