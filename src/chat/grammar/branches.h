// Multiplies out a schema's references and logic, one level at a time. What is left is a list of branches, each with
// one type and plain limits. The schemas of items and properties stay as they are, as demands on the next level.
//
// A value of a branch is always valid. The reverse may fail only under a negation ("not", "oneOf", "if"), where a way
// of breaking a schema that has no plain form is left out.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "chat/grammar/number_rule.h"
#include "chat/grammar/regex.h"
#include "chat/grammar/schema_reader.h"

namespace outrider::grammar {

struct Demand {
  jinja::Value schema;
  bool negated = false;
};
using Demands = std::vector<Demand>;
// Equal for demands that hold the very same schemas, as long as those live.
using DemandsKey = std::vector<std::pair<const void*, bool>>;

struct Branch {
  // The schemas from `first` to before `last` among the parts decide what `schema` has left to apply to.
  struct Unevaluated {
    jinja::Value schema;
    std::size_t first = 0;
    std::size_t last = 0;
  };

  JsonTypes types = 0;                                        // one type; kJsonNumber, or kJsonInteger
  bool typed = false;                                         // a schema has named it
  std::shared_ptr<const std::vector<std::string>> constants;  // strings as they are, and other scalars in JSON
  std::vector<std::string> excluded;                          // strings
  NumberRule number;
  int least = 0;  // characters, items or properties
  int most = kUnlimited;
  std::vector<std::shared_ptr<const Dfa>> patterns;
  std::vector<std::shared_ptr<const Dfa>> formats;
  bool unique = false;

  std::vector<jinja::Value> parts;  // the schemas whose keywords for items and properties hold
  std::vector<Unevaluated> unevaluated;
  std::vector<std::string> required;
  std::vector<std::string> absent;
  std::vector<std::pair<std::string, Demand>> on_members;
  std::vector<std::pair<int, Demand>> on_items;

  std::vector<std::pair<jinja::Value, std::string_view>> denied;  // schemas still to be broken, and their keywords
};
using Branches = std::vector<Branch>;

class Brancher {
 public:
  static constexpr int kMaxDepth = 64;  // of references and logic in each other, with no item or property between
  static constexpr std::size_t kMaxBranches = 4096;

  explicit Brancher(SchemaReader& reader) : reader_(reader) {}

  // Follows plain references, and drops what rules nothing out.
  DemandsKey simplify(Demands& demands);
  Branches expand(const Demands& demands);

  // An object has no other keys than these, in the schema's order, unless it is open or has patternProperties.
  std::vector<std::string> names(const Branch& object);
  bool is_open(const Branch& object);
  Demands on_member(const Branch& object, const std::string& name);
  // For a key that is not among the names, and in which just the patterns `found` are found.
  Demands on_other_member(const Branch& object, const std::vector<std::string>& found);
  int listed_items(const Branch& array);
  Demands on_item(const Branch& array, int index);

 private:
  using Value = jinja::Value;

  // branches.cpp
  const Branches& without_negations(Demands demands);
  void charge(const Branch& branch);
  void append(Branches& branches, Branches more);
  Branches require(Branches branches, const Value& schema);
  Branches require_one_of(const Branches& branches, const Value& schema, std::string_view keyword);
  Branches require_condition(Branches branches, const Value& schema, bool negated);
  Branches require_dependencies(Branches branches, const Value& schema);
  Branches require_constants(Branches branches, const jinja::List& constants);
  bool restrict(Branch& branch, const Value& schema);
  void restrict_number(Branch& branch, const Value& schema);
  void restrict_string(Branch& branch, const Value& schema);
  std::vector<NumberRule::Bound> bounds(const Value& schema, bool lower);
  bool keep_constants(Branch& branch, const jinja::List& values, bool among);
  bool is_possible(const Branch& branch);
  template <class Finds>
  Demands on_key(const Branch& object, const std::string* name, Finds finds);
  std::pair<const jinja::List*, Value> item_schemas(const Value& schema);

  // negation.cpp
  Branches settle_denials(Branches branches, std::string_view& lossy_keyword);
  Branches deny(Branches branches, const Value& schema);
  bool always_breaks(Branch& branch, const Value& schema);
  bool object_always_breaks(Branch& object, const Value& schema);
  void break_logic(const Branch& branch, const Value& schema, Branches& ways);
  void break_constants(const Branch& branch, const Value& schema, Branches& ways);
  void break_limits(const Branch& branch, const Value& schema, Branches& ways);
  void break_members(const Branch& object, const Value& schema, Branches& ways);
  bool may_break(const Demands& demands, const Value& schema);

  SchemaReader& reader_;
  int depth_ = 0;
  bool peeking_ = false;  // at the next level, to rule branches out early
  bool lossy_ = false;    // a way of breaking a schema has been left out
  std::map<DemandsKey, std::pair<Demands, Branches>> expanded_;
};

// The keywords that limit the size of a value of this type, or empty ones.
std::pair<std::string_view, std::string_view> size_keywords(JsonTypes types);

}  // namespace outrider::grammar
