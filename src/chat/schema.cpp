#include "chat/schema.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <optional>
#include <set>
#include <span>

#include "chat/jinja/operators.h"
#include "chat/jinja/strings.h"

namespace outrider {
namespace {

using jinja::Value;
using Type = Value::Type;

// References may form cycles, and may fan out.
constexpr int kMaxDepth = 32;
constexpr std::size_t kMaxVisitedBytes = std::size_t{256} << 20U;

// The items live as long as the schema that `value` came from.
std::span<const Value> listed(const Value& value) {
  if (!value.is(Type::List)) return {};
  return value.as_list();
}

class TypeFinder {
 public:
  explicit TypeFinder(Value root) : root_(std::move(root)) {}

  // The types of the value itself, or of one of its properties; empty where the schema does not say.
  std::optional<JsonTypes> find(const Value& schema, std::optional<std::string_view> key, int depth = 0) {
    if (!may_visit(schema, depth)) return std::nullopt;
    std::optional<JsonTypes> types = key ? of_property(schema, *key, depth) : stated(schema);
    const auto narrow = [&](std::optional<JsonTypes> more) {
      if (more) types = types.value_or(kJsonAny) & *more;
    };
    narrow(find(target_of(schema), key, depth + 1));
    for (const Value& part : listed(schema.member("allOf"))) narrow(find(part, key, depth + 1));
    for (const char* keyword : {"anyOf", "oneOf"}) {
      JsonTypes either = 0;
      for (const Value& option : listed(schema.member(keyword))) {
        either |= find(option, key, depth + 1).value_or(key ? 0 : kJsonAny);
      }
      if (either != 0) narrow(either);
    }
    return types;
  }

  void find_names(const Value& schema, std::vector<std::string>& names, int depth = 0) {
    if (!may_visit(schema, depth)) return;
    if (const Value properties = schema.member("properties");
        properties.is(Type::Dict) && seen_.insert(&schema.as_dict()).second) {
      for (const auto& entry : properties.as_dict()) names.push_back(entry.first);
    }
    find_names(target_of(schema), names, depth + 1);
    for (const char* keyword : {"allOf", "anyOf", "oneOf"}) {
      for (const Value& part : listed(schema.member(keyword))) find_names(part, names, depth + 1);
    }
  }

 private:
  // Counting bytes bounds the time too where a schema has long lists.
  bool may_visit(const Value& schema, int depth) {
    if (!schema.is(Type::Dict) || depth > kMaxDepth) return false;
    visited_bytes_ += std::max(schema.bytes(), kMaxVisitedBytes / 4096);
    return visited_bytes_ <= kMaxVisitedBytes;
  }

  [[nodiscard]] Value target_of(const Value& schema) const {
    const Value reference = schema.member("$ref");
    return reference.is(Type::String) ? resolve_reference(root_, reference.as_string()) : Value();
  }

  std::optional<JsonTypes> of_property(const Value& schema, std::string_view key, int depth) {
    const Value property = schema.member("properties").member(key);
    if (property.is(Type::Undefined) && schema.has_key("patternProperties")) return std::nullopt;
    return find(property.is(Type::Undefined) ? schema.member("additionalProperties") : property, {}, depth + 1);
  }

  static std::optional<JsonTypes> stated(const Value& schema) {
    if (schema.has_key("const")) return type_of(schema.member("const"));
    JsonTypes types = 0;
    for (const Value& option : listed(schema.member("enum"))) types |= type_of(option);
    if (types != 0) return types;
    const Value names = schema.member("type");
    for (const Value& name : names.is(Type::List) ? names.as_list() : jinja::List{names}) {
      if (name.is(Type::String)) types |= types_named(name.as_string());
    }
    if (types == 0) return std::nullopt;
    return schema.member("nullable").truthy() ? types | kJsonNull : types;
  }

  Value root_;
  std::size_t visited_bytes_ = 0;
  std::set<const void*> seen_;
};

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (std::size_t at = 0; at < text.size(); ++at) {
    unsigned char code = 0;
    const std::string_view digits = text.substr(at + 1, 2);
    const bool escaped = text[at] == '%' && digits.size() == 2 &&
                         std::from_chars(digits.begin(), digits.end(), code, 16).ptr == digits.end();
    decoded += escaped ? static_cast<char>(code) : text[at];
    at += escaped ? 2 : 0;
  }
  return decoded;
}

}  // namespace

JsonTypes type_of(const Value& value) {
  if (value.is(Type::None)) return kJsonNull;
  if (value.is(Type::Bool)) return kJsonBoolean;
  if (value.is_number()) return std::trunc(value.as_float()) == value.as_float() ? kJsonInteger : kJsonFraction;
  if (value.is(Type::String)) return kJsonString;
  if (value.is(Type::List)) return kJsonArray;
  return value.is(Type::Dict) ? kJsonObject : 0;
}

JsonTypes types_named(std::string_view name) {
  using Named = std::pair<std::string_view, JsonTypes>;
  constexpr std::array kNames{Named{"null", kJsonNull},       Named{"boolean", kJsonBoolean},
                              Named{"integer", kJsonInteger}, Named{"number", kJsonNumber},
                              Named{"string", kJsonString},   Named{"array", kJsonArray},
                              Named{"object", kJsonObject}};
  const auto* found = std::ranges::find(kNames, name, &Named::first);
  return found == kNames.end() ? 0 : found->second;
}

Value resolve_reference(const Value& root, std::string_view reference) {
  const std::string pointer = percent_decoded(reference);
  const std::vector<std::string_view> steps = jinja::split(pointer, "/");
  if (steps[0] != "#" && !pointer.empty()) return {};
  Value target = root;
  for (std::size_t i = 1; i < steps.size(); ++i) {
    std::int64_t index = 0;
    if (target.is(Type::List) && std::from_chars(steps[i].begin(), steps[i].end(), index).ec == std::errc()) {
      target = jinja::item_of(target, Value::integer(index));
    } else {
      target = target.member(jinja::replace(jinja::replace(steps[i], "~1", "/"), "~0", "~"));
    }
  }
  return target;
}

std::vector<std::string> property_names(const Value& root) {
  std::vector<std::string> names;
  TypeFinder(root).find_names(root, names);
  return names;
}

JsonTypes property_types(const Value& root, std::string_view key) {
  return TypeFinder(root).find(root, key).value_or(kJsonAny);
}

}  // namespace outrider
