// Reads the keywords of one schema document, and keeps account of those that cannot be enforced.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "chat/grammar/budget.h"
#include "chat/grammar/decimal.h"
#include "chat/grammar/dfa.h"
#include "chat/schema.h"

namespace outrider::grammar {

enum class Rigour : std::uint8_t {
  Strict,      // what cannot be enforced is refused
  BestEffort,  // it is passed over, and named
  Loose,       // so is every keyword that could cut a value short; and no valid value is ruled out
};

class SchemaReader {
 public:
  SchemaReader(jinja::Value root, Rigour rigour, Budget& budget);

  [[nodiscard]] const jinja::Value& root() const { return root_; }
  [[nodiscard]] Rigour rigour() const { return rigour_; }
  [[nodiscard]] Budget& budget() const { return budget_; }
  [[nodiscard]] const std::set<std::string>& unenforced() const { return unenforced_; }

  // Throws std::invalid_argument if the rigour is strict.
  void cannot_enforce(std::string_view keyword, std::string_view circumstance = "");

  // Each gives nothing if the keyword is absent, is passed over at this rigour, or is malformed.
  jinja::Value keyword(const jinja::Value& schema, std::string_view name,
                       std::initializer_list<jinja::Value::Type> types = {});
  jinja::Value subschema(const jinja::Value& schema, std::string_view name);
  const jinja::List& list(const jinja::Value& schema, std::string_view name);
  const jinja::Entries& entries(const jinja::Value& schema, std::string_view name);
  std::optional<int> count(const jinja::Value& schema, std::string_view name);
  std::optional<Decimal> number(const jinja::Value& schema, std::string_view name);
  jinja::Value target(const jinja::Value& schema);  // of its $ref
  // What "type" and "nullable" allow.
  std::optional<JsonTypes> types(const jinja::Value& schema);
  // What "enum" and "const" allow.
  std::optional<jinja::List> constants(const jinja::Value& schema);

  // The types that its keywords for one type speak of, such as objects for "properties".
  [[nodiscard]] JsonTypes types_spoken_of(const jinja::Value& schema) const;
  // Whether it has a keyword that rules anything out, other than `except`.
  [[nodiscard]] static bool restricts(const jinja::Value& schema, std::string_view except = "");
  // Before the draft of 2019, the keywords beside a $ref counted for nothing.
  [[nodiscard]] bool is_only_reference(const jinja::Value& schema) const;

  // As compile_pattern(), but null if `keyword`, which has the pattern, cannot be enforced.
  std::shared_ptr<const Dfa> automaton(const std::string& pattern, bool found, std::string_view keyword);

 private:
  void find_identifiers(const jinja::Value& value);

  jinja::Value root_;
  Rigour rigour_;
  Budget& budget_;
  bool is_old_draft_;
  std::set<std::string> unenforced_;
  std::optional<jinja::Variables> identified_;
  jinja::Variables targets_;
  std::map<std::pair<std::string, bool>, std::shared_ptr<const Dfa>> automata_;
};

}  // namespace outrider::grammar
