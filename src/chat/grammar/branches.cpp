#include "chat/grammar/branches.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "chat/grammar/pattern.h"
#include "chat/jinja/nesting.h"
#include "chat/jinja/print.h"

namespace outrider::grammar {
namespace {

using jinja::Value;
using Type = Value::Type;

// It marks a schema made from a constant, whose properties do not count as evaluated.
constexpr const char* kConstantMark = "$constant";

Branches every_type() {
  const auto among = [](std::vector<std::string> words) {
    return std::make_shared<const std::vector<std::string>>(std::move(words));
  };
  return {{.types = kJsonObject},
          {.types = kJsonArray},
          {.types = kJsonString},
          {.types = kJsonNumber},
          {.types = kJsonBoolean, .constants = among({"true", "false"})},
          {.types = kJsonNull, .constants = among({"null"})}};
}

// An array or an object as a schema, so that it may be written with any spacing and order.
Value schema_of_constant(const Value& constant) {
  const auto exactly = [](const Value& value) { return Value::dict({{"const", value}}); };
  jinja::List list;
  if (constant.is(Type::List)) {
    for (const Value& item : constant.as_list()) list.push_back(exactly(item));
    return Value::dict({{"prefixItems", Value::list(std::move(list))}, {"items", Value::boolean(false)}});
  }
  jinja::Entries properties;
  for (const auto& [key, member] : constant.as_dict()) {
    list.push_back(Value::string(key));
    properties.emplace_back(key, exactly(member));
  }
  return Value::dict({{"properties", Value::dict(std::move(properties))},
                      {"required", Value::list(std::move(list))},
                      {"additionalProperties", Value::boolean(false)},
                      {kConstantMark, Value::boolean(true)}});
}

void add_demand(Demands& demands, const Value& schema) {
  if (!schema.is(Type::Undefined)) demands.push_back({.schema = schema});
}

}  // namespace

std::pair<std::string_view, std::string_view> size_keywords(JsonTypes types) {
  if (types == kJsonString) return {"minLength", "maxLength"};
  if (types == kJsonArray) return {"minItems", "maxItems"};
  if (types == kJsonObject) return {"minProperties", "maxProperties"};
  return {};
}

DemandsKey Brancher::simplify(Demands& demands) {
  Demands kept;
  std::set<DemandsKey::value_type> key;
  for (Demand demand : demands) {
    for (int hops = 0; hops < kMaxDepth && reader_.is_only_reference(demand.schema); ++hops) {
      demand.schema = reader_.target(demand.schema);
    }
    const bool is_dict = demand.schema.is(Type::Dict);
    if (!is_dict && !demand.schema.is(Type::Bool) && !demand.schema.is(Type::Undefined)) {
      reader_.cannot_enforce("properties", "unless each is a schema");
    }
    reader_.budget().spend(20 + (is_dict ? demand.schema.as_dict().size() : 0));
    const bool restricts = SchemaReader::restricts(demand.schema);
    if (!restricts || !is_dict) {
      if (restricts == demand.negated) continue;
      demands = {{.schema = Value::boolean(false)}};
      return {{nullptr, false}};
    }
    if (key.emplace(&demand.schema.as_dict(), demand.negated).second) kept.push_back(std::move(demand));
  }
  demands = std::move(kept);
  return {key.begin(), key.end()};
}

const Branches& Brancher::without_negations(Demands demands) {
  const DemandsKey key = simplify(demands);
  if (const auto known = expanded_.find(key); known != expanded_.end()) return known->second.second;
  Branches branches = every_type();
  for (const Demand& demand : demands) {
    if (!demand.negated) branches = require(std::move(branches), demand.schema);
  }
  for (const Demand& demand : demands) {
    if (!demand.negated) continue;
    for (Branch& branch : branches) branch.denied.emplace_back(demand.schema, "");
  }
  for (const Branch& branch : branches) {
    reader_.budget().allocate(sizeof(Branch) +
                              (32 * (branch.parts.size() + branch.required.size() + branch.denied.size())));
  }
  branches.shrink_to_fit();
  return expanded_.try_emplace(key, std::move(demands), std::move(branches)).first->second.second;
}

Branches Brancher::expand(const Demands& demands) {
  const Branches& plain = without_negations(demands);
  std::string_view lossy_keyword;
  Branches branches = settle_denials(plain, lossy_keyword);
  if (!branches.empty() || lossy_keyword.empty()) return branches;
  reader_.cannot_enforce(lossy_keyword, "where a value would have to break another schema in such a way");
  return plain;
}

// It is called for each copy. Most copies are soon dropped, so only what can make one large counts in full.
void Brancher::charge(const Branch& branch) {
  const std::size_t entries = branch.parts.size() + branch.denied.size() + branch.on_members.size() +
                              branch.on_items.size() + branch.patterns.size() + branch.unevaluated.size();
  std::size_t bytes = (sizeof(Branch) / 4) + (48 * entries);
  for (const auto* texts : {&branch.required, &branch.absent, &branch.excluded}) {
    for (const std::string& text : *texts) bytes += 32 + text.size();
  }
  reader_.budget().spend(20);
  reader_.budget().allocate(bytes);
}

void Brancher::append(Branches& branches, Branches more) {
  for (Branch& branch : more) {
    charge(branch);
    branches.push_back(std::move(branch));
  }
}

Branches Brancher::require(Branches branches, const Value& schema) {
  if (branches.empty() || schema == Value::boolean(false)) return {};
  if (!schema.is(Type::Dict)) return branches;
  if (depth_ == kMaxDepth) {
    reader_.cannot_enforce("$ref",
                           fmt::format("where references and logic nest more than {} deep, or in a circle", kMaxDepth));
    return branches;
  }
  const jinja::Nesting nesting(depth_, kMaxDepth);
  if (reader_.is_only_reference(schema)) return require(std::move(branches), reader_.target(schema));
  for (const char* keyword : {"$dynamicRef", "$recursiveRef"}) {
    if (schema.has_key(keyword)) reader_.cannot_enforce(keyword);
  }

  std::erase_if(branches, [&](Branch& branch) { return !restrict(branch, schema); });
  if (const auto constants = reader_.constants(schema)) branches = require_constants(std::move(branches), *constants);
  branches = require(std::move(branches), reader_.target(schema));
  for (const Value& part : reader_.list(schema, "allOf")) branches = require(std::move(branches), part);
  for (const std::string_view keyword : {"anyOf", "oneOf"}) {
    if (schema.has_key(keyword)) branches = require_one_of(branches, schema, keyword);
  }
  branches = require_dependencies(require_condition(std::move(branches), schema, false), schema);

  const Value denied = reader_.subschema(schema, "not");
  const Value unevaluated = reader_.subschema(schema, "unevaluatedProperties");
  for (Branch& branch : branches) {
    if (!denied.is(Type::Undefined)) branch.denied.emplace_back(denied, "not");
    if (branch.types != kJsonObject || unevaluated.is(Type::Undefined)) continue;
    const auto is_own = [&](const Value& part) { return &part.as_dict() == &schema.as_dict(); };
    const auto first = static_cast<std::size_t>(std::ranges::find_if(branch.parts, is_own) - branch.parts.begin());
    branch.unevaluated.push_back({.schema = unevaluated, .first = first, .last = branch.parts.size()});
  }
  // Whoever lists properties and names no type still means an object.
  if (const JsonTypes meant = reader_.types_spoken_of(schema); meant != 0 && reader_.rigour() != Rigour::Loose) {
    std::erase_if(branches, [&](const Branch& branch) { return !branch.typed && (branch.types & meant) == 0; });
  }
  return branches;
}

Branches Brancher::require_one_of(const Branches& branches, const Value& schema, std::string_view keyword) {
  const jinja::List& options = reader_.list(schema, keyword);
  if (!schema.member(keyword).is(Type::List)) return branches;
  const bool exclusive = keyword == "oneOf" && reader_.rigour() != Rigour::Loose;
  if (keyword == "oneOf" && !exclusive) reader_.cannot_enforce(keyword);
  Branches all;
  for (const Value& option : options) {
    for (const Branch& branch : branches) charge(branch);
    Branches chosen = require(branches, option);
    for (Branch& branch : chosen) {
      for (std::size_t i = 0; exclusive && i < options.size(); ++i) {
        if (&options[i] != &option) branch.denied.emplace_back(options[i], keyword);
      }
      charge(branch);
    }
    std::ranges::move(chosen, std::back_inserter(all));
    if (all.size() > kMaxBranches) {
      reader_.cannot_enforce(keyword, fmt::format("where it makes more than {} cases", kMaxBranches));
      return branches;
    }
  }
  return all;
}

// With `negated`, the value breaks the side of the condition that applies to it.
Branches Brancher::require_condition(Branches branches, const Value& schema, bool negated) {
  const Value condition = reader_.subschema(schema, "if");
  if (condition.is(Type::Undefined)) return negated ? Branches() : branches;
  const auto follow = [&](Branches taken, const char* side) {
    const Value consequence = reader_.subschema(schema, side);
    return negated ? deny(std::move(taken), consequence) : require(std::move(taken), consequence);
  };
  for (const Branch& branch : branches) charge(branch);
  Branches all = follow(require(branches, condition), "then");
  Branches others = branches;
  for (Branch& branch : others) branch.denied.emplace_back(condition, "if");
  append(all, follow(std::move(others), "else"));
  if (all.size() <= kMaxBranches) return all;
  reader_.cannot_enforce("if", fmt::format("where it makes more than {} cases", kMaxBranches));
  return branches;
}

Branches Brancher::require_dependencies(Branches branches, const Value& schema) {
  for (const char* keyword : {"dependencies", "dependentRequired", "dependentSchemas"}) {
    for (const auto& [name, needs] : reader_.entries(schema, keyword)) {
      Branches all;
      for (const Branch& branch : branches) {
        Branch without = branch;
        without.absent.push_back(name);
        if (branch.types != kJsonObject || is_possible(without)) append(all, {without});
        if (branch.types != kJsonObject) continue;
        Branches with{branch};
        with[0].required.push_back(name);
        append(all, require(std::move(with), Value::dict({{needs.is(Type::List) ? "required" : "allOf",
                                                           needs.is(Type::List) ? needs : Value::list({needs})}})));
      }
      if (all.size() <= kMaxBranches) {
        branches = std::move(all);
      } else {
        reader_.cannot_enforce(keyword, fmt::format("where it makes more than {} cases", kMaxBranches));
      }
    }
  }
  return branches;
}

Branches Brancher::require_constants(Branches branches, const jinja::List& constants) {
  Branches kept;
  for (Branch& branch : branches) {
    branch.typed = true;
    if ((branch.types & (kJsonArray | kJsonObject)) == 0) {
      if (keep_constants(branch, constants, true)) kept.push_back(std::move(branch));
      continue;
    }
    reader_.budget().spend(constants.size());
    for (const Value& constant : constants) {
      if (type_of(constant) != branch.types) continue;
      Branch exact = branch;
      if (constant.is(Type::List)) exact.least = std::max(exact.least, static_cast<int>(constant.as_list().size()));
      reader_.budget().allocate(4 * constant.bytes());
      append(kept, require({exact}, schema_of_constant(constant)));
    }
  }
  return kept;
}

// Keeps the scalars that are among the values, or those that are not. Returns whether any is left.
bool Brancher::keep_constants(Branch& branch, const jinja::List& values, bool among) {
  const bool numeric = (branch.types & kJsonNumber) != 0;
  std::vector<std::string> given;
  for (const Value& value : values) {
    reader_.budget().spend(2);
    if ((type_of(value) & branch.types) == 0) continue;
    given.push_back(value.is(Type::String) ? value.as_string() : jinja::to_json(value));
    reader_.budget().allocate(32 + given.back().size());
  }
  if (branch.constants) {
    const auto identity = [&](const std::string& text) {
      reader_.budget().spend(20 + (text.size() / 8));
      return numeric ? Decimal(text).canonical() : text;
    };
    std::set<std::string> identities;
    for (const std::string& text : given) identities.insert(identity(text));
    given = *branch.constants;
    std::erase_if(given, [&](const std::string& text) { return identities.contains(identity(text)) != among; });
    if (given.size() == branch.constants->size()) return true;
    for (const std::string& text : given) reader_.budget().allocate(32 + text.size());
  }
  branch.constants = std::make_shared<const std::vector<std::string>>(std::move(given));
  return !branch.constants->empty();
}

// Applies the keywords that leave no choice. Returns whether a value may be left.
bool Brancher::restrict(Branch& branch, const Value& schema) {
  if (const std::optional<JsonTypes> types = reader_.types(schema)) {
    branch.types &= *types;
    branch.typed = true;
  }
  if (const auto [least, most] = size_keywords(branch.types); !least.empty()) {
    branch.least = std::max(branch.least, reader_.count(schema, least).value_or(0));
    branch.most = std::min(branch.most, reader_.count(schema, most).value_or(kUnlimited));
  }
  if ((branch.types & kJsonNumber) != 0) restrict_number(branch, schema);
  if (branch.types == kJsonString) restrict_string(branch, schema);
  if (branch.types == kJsonArray) {
    if (schema.has_key("contains")) reader_.cannot_enforce("contains");
    if (schema.member("uniqueItems").truthy() && reader_.keyword(schema, "uniqueItems").truthy()) branch.unique = true;
  }
  if (branch.types == kJsonObject) {
    for (const Value& name : reader_.list(schema, "required")) {
      if (!name.is(Type::String)) {
        reader_.cannot_enforce("required", "unless it lists names");
        continue;
      }
      reader_.budget().allocate(32 + name.as_string().size());
      branch.required.push_back(name.as_string());
    }
  }
  if (branch.types == kJsonArray || branch.types == kJsonObject) branch.parts.push_back(schema);
  return is_possible(branch);
}

std::vector<NumberRule::Bound> Brancher::bounds(const Value& schema, bool lower) {
  const char* exclusive = lower ? "exclusiveMinimum" : "exclusiveMaximum";
  // In the fourth draft, the exclusive keyword is a switch for the other.
  const bool is_switch = schema.member(exclusive).is(Type::Bool);
  std::vector<NumberRule::Bound> found;
  if (const auto value = reader_.number(schema, lower ? "minimum" : "maximum")) {
    found.push_back({.value = *value, .open = is_switch && schema.member(exclusive).truthy()});
  }
  if (const auto value = is_switch ? std::nullopt : reader_.number(schema, exclusive)) {
    found.push_back({.value = *value, .open = true});
  }
  return found;
}

void Brancher::restrict_number(Branch& branch, const Value& schema) {
  for (const NumberRule::Bound& bound : bounds(schema, true)) branch.number.raise_minimum(bound);
  for (const NumberRule::Bound& bound : bounds(schema, false)) branch.number.lower_maximum(bound);
  const std::optional<Decimal> step = reader_.number(schema, "multipleOf");
  if (step && (*step <= Decimal() || !branch.number.add_step(*step))) {
    reader_.cannot_enforce("multipleOf", "unless it is positive and has at most 18 digits");
  }
}

void Brancher::restrict_string(Branch& branch, const Value& schema) {
  if (const Value pattern = reader_.keyword(schema, "pattern", {Type::String}); pattern.is(Type::String)) {
    if (auto dfa = reader_.automaton(pattern.as_string(), true, "pattern")) branch.patterns.push_back(std::move(dfa));
  }
  const Value format = schema.member("format");
  const std::optional<std::string> pattern =
      format.is(Type::String) ? format_pattern(format.as_string()) : std::nullopt;
  if (pattern && reader_.keyword(schema, "format").truthy()) {
    if (auto dfa = reader_.automaton(*pattern, true, "format")) branch.formats.push_back(std::move(dfa));
  }
}

bool Brancher::is_possible(const Branch& branch) {
  reader_.budget().spend(5 + (branch.absent.size() * branch.required.size()));
  if (branch.types == 0 || branch.least > branch.most) return false;
  if ((branch.types & kJsonNumber) != 0) return branch.number.allows_prefix("");
  return std::ranges::find_first_of(branch.absent, branch.required) == branch.absent.end();
}

std::vector<std::string> Brancher::names(const Branch& object) {
  std::vector<std::string> found;
  std::set<std::string_view> seen;
  const auto add = [&](const std::string& name) {
    reader_.budget().spend(15 + (name.size() / 8));
    if (seen.insert(name).second) found.push_back(name);
  };
  for (const Value& part : object.parts) {
    for (const auto& entry : reader_.entries(part, "properties")) add(entry.first);
  }
  std::ranges::for_each(object.required, add);
  return found;
}

bool Brancher::is_open(const Branch& object) {
  const auto any_part_has = [&](auto has) { return std::ranges::any_of(object.parts, has); };
  reader_.budget().spend(20 * object.parts.size());
  return reader_.rigour() == Rigour::Loose || any_part_has([](const Value& part) {
           const auto allows = [](const Value& rest) { return rest.is(Type::Dict) || rest.truthy(); };
           return allows(part.member("additionalProperties")) || allows(part.member("unevaluatedProperties"));
         }) ||
         !any_part_has([](const Value& part) {
           return part.member("properties").truthy() || part.member("patternProperties").truthy();
         });
}

// `finds(pattern, surely)` says whether every validator finds the pattern in the key, or whether any does.
template <class Finds>
Demands Brancher::on_key(const Branch& object, const std::string* name, Finds finds) {
  Demands demands;
  std::vector<bool> evaluates;
  for (const Value& part : object.parts) {
    const Value listed = name ? reader_.keyword(part, "properties", {Type::Dict}).member(*name) : Value();
    add_demand(demands, listed);
    bool covered = !listed.is(Type::Undefined);
    const jinja::Entries& patterns = reader_.entries(part, "patternProperties");
    // Where a pattern is not enforced, nobody can tell which keys are the additional ones.
    covered = covered || (patterns.empty() && part.member("patternProperties").truthy());
    for (const auto& [pattern, schema] : patterns) {
      if (!reader_.automaton(pattern, true, "patternProperties") ||
          !reader_.automaton(pattern, false, "patternProperties")) {
        covered = true;
        continue;
      }
      if (finds(pattern, false)) add_demand(demands, schema);
      covered = covered || finds(pattern, true);
    }
    const Value rest = reader_.subschema(part, "additionalProperties");
    if (!covered) add_demand(demands, rest);
    evaluates.push_back((covered || !rest.is(Type::Undefined)) && !part.has_key(kConstantMark));
  }
  for (const Branch::Unevaluated& rest : object.unevaluated) {
    bool evaluated = false;
    for (std::size_t part = rest.first; part < rest.last; ++part) evaluated = evaluated || evaluates[part];
    if (evaluated) continue;
    add_demand(demands, rest.schema);
    evaluates[rest.first] = true;
  }
  return demands;
}

Demands Brancher::on_member(const Branch& object, const std::string& name) {
  reader_.budget().spend(object.absent.size() + object.on_members.size());
  if (std::ranges::count(object.absent, name) > 0) return {{.schema = Value::boolean(false)}};
  Demands demands = on_key(object, &name, [&](const std::string& pattern, bool surely) {
    reader_.budget().spend(2 * name.size());
    return reader_.automaton(pattern, surely, "patternProperties")->accepts(to_characters(name)) == surely;
  });
  for (const auto& [key, demand] : object.on_members) {
    if (key == name) demands.push_back(demand);
  }
  return demands;
}

Demands Brancher::on_other_member(const Branch& object, const std::vector<std::string>& found) {
  return on_key(object, nullptr,
                [&](const std::string& pattern, bool) { return std::ranges::count(found, pattern) > 0; });
}

// Those of the first items, and that of the rest. Before the draft of 2020, a tuple was a list under "items".
std::pair<const jinja::List*, Value> Brancher::item_schemas(const Value& schema) {
  const bool old_tuple = schema.member("items").is(Type::List);
  const Value rest = reader_.subschema(schema, old_tuple ? "additionalItems" : "items");
  return {&reader_.list(schema, old_tuple ? "items" : "prefixItems"),
          rest.is(Type::Undefined) ? reader_.subschema(schema, "unevaluatedItems") : rest};
}

int Brancher::listed_items(const Branch& array) {
  int count = 0;
  for (const Value& part : array.parts) count = std::max(count, static_cast<int>(item_schemas(part).first->size()));
  for (const auto& entry : array.on_items) count = std::max(count, entry.first + 1);
  return count;
}

Demands Brancher::on_item(const Branch& array, int index) {
  Demands demands;
  for (const Value& part : array.parts) {
    const auto [first, rest] = item_schemas(part);
    add_demand(demands, index < std::ssize(*first) ? (*first)[index] : rest);
  }
  for (const auto& [place, demand] : array.on_items) {
    if (place == index) demands.push_back(demand);
  }
  return demands;
}

}  // namespace outrider::grammar
