#include "chat/grammar/schema_reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "chat/grammar/pattern.h"
#include "chat/jinja/print.h"
#include "chat/jinja/strings.h"

namespace outrider::grammar {
namespace {

using jinja::Value;
using Type = Value::Type;

constexpr double kLargestCount = 1e9;
constexpr int kLargestMagnitude = 400;

struct Keyword {
  JsonTypes types = 0;    // that it speaks of; none if it speaks of all
  bool is_loose = false;  // it holds at Rigour::Loose too
};

const Keyword* find_keyword(std::string_view name) {
  static const auto kKeywords = [] {
    std::map<std::string_view, Keyword> keywords;
    const auto add = [&](JsonTypes types, bool is_loose, std::string_view names) {
      for (const std::string_view one : jinja::split(names, " ")) keywords[one] = {types, is_loose};
    };
    add(0, true, "$ref $dynamicRef $recursiveRef allOf anyOf oneOf const enum type");
    add(0, false, "not if");
    add(kJsonNumber, false, "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf");
    add(kJsonString, false, "minLength maxLength pattern format");
    add(kJsonArray, true, "items prefixItems additionalItems");
    add(kJsonArray, false, "unevaluatedItems minItems maxItems uniqueItems contains");
    add(kJsonObject, true, "properties required additionalProperties");
    add(kJsonObject, false,
        "unevaluatedProperties patternProperties propertyNames minProperties maxProperties dependencies "
        "dependentRequired dependentSchemas");
    return keywords;
  }();
  const auto found = kKeywords.find(name);
  return found == kKeywords.end() ? nullptr : &found->second;
}

}  // namespace

SchemaReader::SchemaReader(Value root, Rigour rigour, Budget& budget)
    : root_(std::move(root)), rigour_(rigour), budget_(budget) {
  const Value draft = root_.member("$schema");
  is_old_draft_ = draft.is(Type::String) && draft.as_string().find("/draft-0") != std::string::npos;
}

void SchemaReader::cannot_enforce(std::string_view keyword, std::string_view circumstance) {
  if (rigour_ == Rigour::Strict) {
    throw std::invalid_argument(fmt::format("the keyword \"{}\" cannot be enforced{}{}", keyword,
                                            circumstance.empty() ? "" : " ", circumstance));
  }
  unenforced_.emplace(keyword);
}

Value SchemaReader::keyword(const Value& schema, std::string_view name, std::initializer_list<Type> types) {
  budget_.spend(5);
  Value value = schema.member(name);
  if (value.is(Type::Undefined)) return value;
  if (types.size() > 0 && std::ranges::count(types, value.type()) == 0) {
    cannot_enforce(name, fmt::format("when it is {}", value.type_name()));
  } else if (const Keyword* known = find_keyword(name); known && !known->is_loose && rigour_ == Rigour::Loose) {
    cannot_enforce(name);
  } else {
    return value;
  }
  return {};
}

Value SchemaReader::subschema(const Value& schema, std::string_view name) {
  return keyword(schema, name, {Type::Dict, Type::Bool});
}

// The results of these two live as long as `schema`, which shares them.
const jinja::List& SchemaReader::list(const Value& schema, std::string_view name) {
  static const Value kNone = Value::list({});
  const Value value = keyword(schema, name, {Type::List});
  const jinja::List& items = (value.is(Type::List) ? value : kNone).as_list();
  budget_.spend(items.size());
  return items;
}

const jinja::Entries& SchemaReader::entries(const Value& schema, std::string_view name) {
  static const Value kNone = Value::dict({});
  const Value value = keyword(schema, name, {Type::Dict});
  const jinja::Entries& items = (value.is(Type::Dict) ? value : kNone).as_dict();
  budget_.spend(items.size());
  return items;
}

std::optional<int> SchemaReader::count(const Value& schema, std::string_view name) {
  const Value value = keyword(schema, name, {Type::Int, Type::Float});
  if (value.is(Type::Undefined)) return std::nullopt;
  if (type_of(value) == kJsonInteger && value.as_float() >= 0) {
    return static_cast<int>(std::min(value.as_float(), kLargestCount));
  }
  cannot_enforce(name, "unless it is a count");
  return std::nullopt;
}

std::optional<Decimal> SchemaReader::number(const Value& schema, std::string_view name) {
  const Value value = keyword(schema, name, {Type::Int, Type::Float});
  if (value.is(Type::Undefined)) return std::nullopt;
  const std::string text = jinja::to_json(value);
  budget_.spend(30 + text.size());
  Decimal number(text);
  if (number.magnitude() <= kLargestMagnitude && number.exponent() >= -kLargestMagnitude) return number;
  cannot_enforce(name, fmt::format("with more than {} digits before or after the point", kLargestMagnitude));
  return std::nullopt;
}

void SchemaReader::find_identifiers(const Value& value) {
  budget_.spend(2);
  if (value.is(Type::List)) {
    for (const Value& item : value.as_list()) find_identifiers(item);
  }
  if (!value.is(Type::Dict)) return;
  for (const auto& [key, member] : value.as_dict()) {
    if (member.is(Type::String) && (key == "$id" || key == "id" || key == "$anchor")) {
      const std::string_view name = jinja::strip_right(member.as_string(), "#");
      identified_->emplace(fmt::format("{}{}", key == "$anchor" ? "#" : "", name), value);
    }
    find_identifiers(member);
  }
}

Value SchemaReader::target(const Value& schema) {
  const Value reference = keyword(schema, "$ref", {Type::String});
  if (reference.is(Type::Undefined)) return {};
  const std::string& text = reference.as_string();
  budget_.spend(10 + text.size());
  const auto [known, fresh] = targets_.try_emplace(text, Value());
  Value& found = known->second;
  if (fresh) found = resolve_reference(root_, text);
  if (fresh && found.is(Type::Undefined)) {
    if (!identified_) {
      identified_.emplace();
      find_identifiers(root_);
    }
    const std::size_t hash = std::min(text.find('#'), text.size());
    if (const auto whole = identified_->find(text); whole != identified_->end()) {
      found = whole->second;
    } else if (const auto base = identified_->find(text.substr(0, hash)); base != identified_->end()) {
      found = resolve_reference(base->second, text.substr(hash));
    }
  }
  if (found.is(Type::Dict) || found.is(Type::Bool)) return found;
  cannot_enforce("$ref", "unless it points into the schema, as in #/$defs/name");
  return {};
}

std::optional<JsonTypes> SchemaReader::types(const Value& schema) {
  const Value names = keyword(schema, "type", {Type::String, Type::List});
  if (names.is(Type::Undefined)) return std::nullopt;
  JsonTypes types = schema.member("nullable").truthy() ? kJsonNull : 0;
  for (const Value& name : names.is(Type::List) ? names.as_list() : jinja::List{names}) {
    budget_.spend(5);
    const JsonTypes named = name.is(Type::String) ? types_named(name.as_string()) : 0;
    if (named == 0) {
      cannot_enforce("type", "unless it names a JSON type");
      return std::nullopt;
    }
    types |= named;
  }
  return types;
}

std::optional<jinja::List> SchemaReader::constants(const Value& schema) {
  const Value one = keyword(schema, "const");
  const Value many = keyword(schema, "enum", {Type::List});
  budget_.spend((one.bytes() + many.bytes()) / 8);
  if (one.is(Type::Undefined)) return many.is(Type::List) ? std::optional(many.as_list()) : std::nullopt;
  const auto same = [&](const Value& other) { return other == one && type_of(other) == type_of(one); };
  return !many.is(Type::List) || std::ranges::any_of(many.as_list(), same) ? jinja::List{one} : jinja::List();
}

JsonTypes SchemaReader::types_spoken_of(const Value& schema) const {
  JsonTypes types = 0;
  budget_.spend(5 * schema.as_dict().size());
  for (const auto& entry : schema.as_dict()) {
    if (const Keyword* known = find_keyword(entry.first)) types |= known->types;
  }
  return types;
}

bool SchemaReader::restricts(const Value& schema, std::string_view except) {
  if (!schema.is(Type::Dict)) return schema.is(Type::Bool) && !schema.truthy();
  return std::ranges::any_of(schema.as_dict(),
                             [&](const auto& entry) { return entry.first != except && find_keyword(entry.first); });
}

bool SchemaReader::is_only_reference(const Value& schema) const {
  if (!schema.is(Type::Dict) || !schema.has_key("$ref")) return false;
  budget_.spend(5 * schema.as_dict().size());
  return is_old_draft_ || !restricts(schema, "$ref");
}

std::shared_ptr<const Dfa> SchemaReader::automaton(const std::string& pattern, bool found, std::string_view keyword) {
  budget_.spend(10 + (pattern.size() / 16));
  const auto [place, fresh] = automata_.try_emplace({pattern, found});
  try {
    if (fresh) place->second = std::make_shared<const Dfa>(compile_pattern(pattern, found, budget_));
  } catch (const PatternError& error) {
    cannot_enforce(keyword, error.what());
  }
  return place->second;
}

}  // namespace outrider::grammar
