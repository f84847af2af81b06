// The half of Brancher that makes values break a schema. A value breaks a schema by breaking one of its keywords, so a
// branch splits into one for each way, unless it breaks the schema already, as the options of most unions do.
#include <algorithm>
#include <utility>

#include "chat/grammar/branches.h"
#include "chat/jinja/nesting.h"
#include "chat/jinja/print.h"

namespace outrider::grammar {
namespace {

using jinja::Value;
using Type = Value::Type;

// The ways of breaking several schemas multiply, and overlap widely. Later ones are left out.
constexpr std::size_t kMaxWays = 32;

bool has(const std::vector<std::string>& names, const std::string& name) { return std::ranges::count(names, name) > 0; }

}  // namespace

// `lossy_keyword` is set to one for which a way was left out.
Branches Brancher::settle_denials(Branches branches, std::string_view& lossy_keyword) {
  Branches settled;
  for (Branch& first : branches) {
    charge(first);
    const std::size_t before = settled.size();
    Branches waiting;
    waiting.push_back(std::move(first));
    while (!waiting.empty() && settled.size() - before < kMaxWays) {
      Branches one;
      one.push_back(std::move(waiting.back()));
      waiting.pop_back();
      if (one[0].denied.empty()) {
        settled.push_back(std::move(one[0]));
        continue;
      }
      const auto [schema, keyword] = one[0].denied.back();
      one[0].denied.pop_back();
      lossy_ = false;
      Branches ways = deny(std::move(one), schema);
      if (lossy_ && !keyword.empty()) lossy_keyword = keyword;
      std::ranges::reverse(ways);
      std::ranges::move(ways, std::back_inserter(waiting));
    }
  }
  return settled;
}

Branches Brancher::deny(Branches branches, const Value& schema) {
  if (branches.empty() || !schema.is(Type::Dict)) return schema == Value::boolean(false) ? branches : Branches();
  if (depth_ == kMaxDepth) {
    lossy_ = true;
    return {};
  }
  const jinja::Nesting nesting(depth_, kMaxDepth);
  if (reader_.is_only_reference(schema)) return deny(std::move(branches), reader_.target(schema));
  Branches kept;
  for (Branch& branch : branches) {
    if (always_breaks(branch, schema)) {
      kept.push_back(std::move(branch));
      continue;
    }
    Branches ways;
    break_constants(branch, schema, ways);
    break_limits(branch, schema, ways);
    if (branch.types == kJsonObject) break_members(branch, schema, ways);
    break_logic(branch, schema, ways);
    std::erase_if(ways, [&](const Branch& way) { return !is_possible(way); });
    std::ranges::move(ways, std::back_inserter(kept));
  }
  if (kept.size() > std::max(kMaxWays, branches.size())) kept.resize(std::max(kMaxWays, branches.size()));
  return kept;
}

// It may rule out keys that an object would not have had anyway, so that it stays true whatever is added later.
bool Brancher::always_breaks(Branch& branch, const Value& schema) {
  if (!schema.is(Type::Dict) || depth_ == kMaxDepth) return schema == Value::boolean(false);
  const jinja::Nesting nesting(depth_, kMaxDepth);
  const auto breaks = [&](const Value& part) { return always_breaks(branch, part); };
  if (reader_.is_only_reference(schema)) return breaks(reader_.target(schema));
  if ((reader_.types(schema).value_or(kJsonAny) & branch.types) == 0) return true;
  if (const auto constants = reader_.constants(schema)) {
    const auto same_type = [&](const Value& value) { return (type_of(value) & branch.types) != 0; };
    Branch common{.types = branch.types, .constants = branch.constants};
    if (branch.constants ? !keep_constants(common, *constants, true) : std::ranges::none_of(*constants, same_type)) {
      return true;
    }
  }
  if (branch.types == kJsonObject && object_always_breaks(branch, schema)) return true;
  for (const char* keyword : {"anyOf", "oneOf"}) {
    if (schema.member(keyword).is(Type::List) && std::ranges::all_of(reader_.list(schema, keyword), breaks))
      return true;
  }
  return breaks(reader_.target(schema)) || std::ranges::any_of(reader_.list(schema, "allOf"), breaks);
}

bool Brancher::object_always_breaks(Branch& object, const Value& schema) {
  const Value listed = schema.member("properties");
  const bool allows_no_others =
      schema.member("additionalProperties") == Value::boolean(false) && !schema.has_key("patternProperties");
  for (const std::string& name : object.required) {
    reader_.budget().spend(5);
    const Value property = listed.member(name);
    if (property.is(Type::Undefined) && allows_no_others) return true;
    if (property.is(Type::Undefined) || peeking_) continue;
    // The property may be a tag, such as a different constant under "kind".
    const Branches& values = without_negations(on_member(object, name));
    peeking_ = true;
    const bool differs = std::ranges::all_of(values, [&](const Branch& value) {
      Branch bare{.types = value.types, .constants = value.constants};
      return always_breaks(bare, property);
    });
    peeking_ = false;
    if (differs) return true;
  }
  const auto lists = [&](const std::string& name) {
    reader_.budget().spend(object.required.size() + (10 * object.parts.size()));
    return has(object.required, name) || std::ranges::any_of(object.parts, [&](const Value& part) {
             return !part.member("properties").member(name).is(Type::Undefined) || part.has_key("patternProperties");
           });
  };
  for (const Value& name : reader_.list(schema, "required")) {
    if (!name.is(Type::String)) continue;
    if (has(object.absent, name.as_string())) return true;
    if (lists(name.as_string()) || is_open(object)) continue;
    object.absent.push_back(name.as_string());
    return true;
  }
  return false;
}

void Brancher::break_logic(const Branch& branch, const Value& schema, Branches& ways) {
  append(ways, deny({branch}, reader_.target(schema)));
  for (const Value& part : reader_.list(schema, "allOf")) append(ways, deny({branch}, part));
  for (const char* keyword : {"anyOf", "oneOf"}) {
    if (!schema.member(keyword).is(Type::List)) continue;
    Branches none{branch};
    for (const Value& option : reader_.list(schema, keyword)) none = deny(std::move(none), option);
    append(ways, std::move(none));
  }
  if (const Value denied = reader_.subschema(schema, "not"); !denied.is(Type::Undefined)) {
    append(ways, require({branch}, denied));
  }
  if (schema.has_key("if")) append(ways, require_condition({branch}, schema, true));
  const std::initializer_list<std::pair<JsonTypes, const char*>> no_plain_form{{kJsonAny, "oneOf"},
                                                                               {kJsonNumber, "multipleOf"},
                                                                               {kJsonString, "format"},
                                                                               {kJsonArray, "uniqueItems"},
                                                                               {kJsonArray, "contains"},
                                                                               {kJsonObject, "patternProperties"},
                                                                               {kJsonObject, "dependencies"},
                                                                               {kJsonObject, "additionalProperties"},
                                                                               {kJsonObject, "propertyNames"},
                                                                               {kJsonObject, "dependentRequired"},
                                                                               {kJsonObject, "dependentSchemas"}};
  for (const auto& [types, keyword] : no_plain_form) {
    lossy_ = lossy_ || ((types & branch.types) != 0 && schema.has_key(keyword));
  }
}

void Brancher::break_constants(const Branch& branch, const Value& schema, Branches& ways) {
  if (branch.types == kJsonNumber && (reader_.types(schema).value_or(kJsonAny) & kJsonFraction) == 0) lossy_ = true;
  const std::optional<jinja::List> constants = reader_.constants(schema);
  if (!constants) return;
  Branch other = branch;
  std::vector<Decimal> numbers;
  for (const Value& value : *constants) {
    if (value.is(Type::String) && !branch.constants) other.excluded.push_back(value.as_string());
    if ((type_of(value) & kJsonNumber) != 0) numbers.emplace_back(jinja::to_json(value));
  }
  if (branch.constants || branch.types == kJsonString) {
    if (!branch.constants || keep_constants(other, *constants, false)) append(ways, {other});
  } else if ((branch.types & kJsonNumber) != 0) {
    std::ranges::sort(numbers);
    for (const Decimal& number : numbers) {
      Branch below = other;
      below.number.lower_maximum({.value = number, .open = true});
      other.number.raise_minimum({.value = number, .open = true});
      append(ways, {below});
    }
    append(ways, {other});
  } else {
    lossy_ = true;
  }
}

void Brancher::break_limits(const Branch& branch, const Value& schema, Branches& ways) {
  const auto way = [&]() -> Branch& {
    charge(branch);
    return ways.emplace_back(branch);
  };
  if (const auto [least, most] = size_keywords(branch.types); !least.empty()) {
    if (const auto count = reader_.count(schema, least)) way().most = std::min(branch.most, *count - 1);
    if (const auto count = reader_.count(schema, most)) way().least = std::max(branch.least, *count + 1);
  }
  if ((branch.types & kJsonNumber) != 0) {
    for (const auto& [value, open] : bounds(schema, true)) way().number.lower_maximum({value, !open});
    for (const auto& [value, open] : bounds(schema, false)) way().number.raise_minimum({value, !open});
  }
  if (const Value pattern = schema.member("pattern"); branch.types == kJsonString && pattern.is(Type::String)) {
    if (auto dfa = reader_.automaton(pattern.as_string(), false, "pattern")) way().patterns.push_back(std::move(dfa));
  }
  if (branch.types != kJsonArray) return;
  // Of the items past a tuple's, only the first is made to break their schema.
  const jinja::List& first = *item_schemas(schema).first;
  const Value rest = reader_.subschema(schema, schema.member("items").is(Type::List) ? "additionalItems" : "items");
  for (int index = 0; index <= std::ssize(first); ++index) {
    const Value item = index < std::ssize(first) ? first[index] : rest;
    if (!may_break(on_item(branch, index), item)) continue;
    Branch& longer = way();
    longer.least = std::max(longer.least, index + 1);
    longer.on_items.push_back({index, {.schema = item, .negated = true}});
  }
}

void Brancher::break_members(const Branch& object, const Value& schema, Branches& ways) {
  const auto way = [&]() -> Branch& {
    charge(object);
    return ways.emplace_back(object);
  };
  for (const Value& name : reader_.list(schema, "required")) {
    if (name.is(Type::String) && !has(object.required, name.as_string())) way().absent.push_back(name.as_string());
  }
  const Value listed = schema.member("properties");
  const Value rest = schema.has_key("patternProperties") ? Value() : reader_.subschema(schema, "additionalProperties");
  std::vector<std::string> keys = names(object);
  if (is_open(object)) {
    for (const auto& entry : reader_.entries(schema, "properties")) {
      reader_.budget().spend(keys.size());
      if (!has(keys, entry.first)) keys.push_back(entry.first);
    }
  }
  for (const std::string& key : keys) {
    const Value property = listed.member(key).is(Type::Undefined) ? rest : listed.member(key);
    if (!SchemaReader::restricts(property) || !may_break(on_member(object, key), property)) continue;
    Branch& with = way();
    with.required.push_back(key);
    with.on_members.push_back({key, {.schema = property, .negated = true}});
  }
}

// It looks one level down, and says yes where that does not tell.
bool Brancher::may_break(const Demands& demands, const Value& schema) {
  if (!SchemaReader::restricts(schema)) return false;
  Demands simple = demands;
  Demands own{{.schema = schema}};
  simplify(simple);
  simplify(own);
  for (const Demand& demand : simple) {
    reader_.budget().spend(demand.schema.bytes() / 64);
    if (!own.empty() && !demand.negated && demand.schema == own[0].schema) return false;
  }
  if (peeking_) return true;
  const Branches& values = without_negations(demands);
  for (const Branch& value : values) charge(value);
  peeking_ = true;
  const bool possible = !deny(values, schema).empty();
  peeking_ = false;
  return possible;
}

}  // namespace outrider::grammar
