// Compiles JSON schemas into a grammar's nodes. It works through a list and not down the schema, so neither a long
// chain of references nor a circle of them takes any stack.
#pragma once

#include <set>
#include <string>

#include "chat/grammar/grammar.h"
#include "chat/grammar/schema_reader.h"

namespace outrider::grammar {

// A grammar with only the nodes that all have. In a call, true, false and null may be spelled as in Python.
Grammar make_grammar(bool of_call);

struct CompiledSchema {
  NodeId node = kAnything;
  std::set<std::string> unenforced;  // keywords
};

// In a call, the schema is of the arguments. Throws std::invalid_argument, and then leaves the grammar as it was, if
// the budget runs out, if the schema allows no value, or if it is strict and has a keyword that cannot be enforced.
CompiledSchema compile_schema(const jinja::Value& schema, Rigour rigour, bool of_call, Grammar& grammar,
                              Budget& budget);

}  // namespace outrider::grammar
