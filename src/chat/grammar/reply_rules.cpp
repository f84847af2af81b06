#include "chat/grammar/reply_rules.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <stdexcept>

#include "chat/grammar/gbnf_reader.h"
#include "chat/grammar/pattern.h"
#include "chat/grammar/schema_compiler.h"
#include "chat/grammar/token_matcher.h"
#include "chat/jinja/parse_json.h"

namespace outrider {
namespace {

using grammar::Budget;
using grammar::Grammar;
using grammar::NodeId;
using grammar::Rigour;
using jinja::Value;
using Mode = ToolChoice::Mode;

Value parse_schema(const std::string& text, Budget& budget) {
  if (text.size() > kMaxSchemaBytes) {
    throw std::invalid_argument(fmt::format("it is larger than {} MiB", kMaxSchemaBytes >> 20U));
  }
  // Parsing cannot be interrupted, so it is paid for beforehand.
  budget.allocate(8 * text.size());
  budget.spend(4 * text.size());
  return jinja::parse_json(text);
}

// Gives nothing if the schema is not strict and cannot be enforced at all. `subject` names it in messages.
template <class Read>
std::optional<NodeId> add_schema(Read read, const std::string& subject, Rigour rigour, bool of_call, Grammar& grammar,
                                 Budget& budget, std::vector<std::string>& notes) {
  try {
    const auto [node, unenforced] = grammar::compile_schema(read(), rigour, of_call, grammar, budget);
    if (!unenforced.empty()) {
      notes.push_back(fmt::format("{}: these keywords are not enforced: {}", subject, fmt::join(unenforced, ", ")));
    }
    return node;
  } catch (const std::invalid_argument& error) {
    if (rigour == Rigour::Strict) throw std::invalid_argument(fmt::format("{}: {}", subject, error.what()));
    notes.push_back(fmt::format("{} is not enforced: {}", subject, error.what()));
    return std::nullopt;
  }
}

// Where a schema that is not strict fails as a whole, its types and keys are still worth a second try.
std::shared_ptr<const Grammar> json_grammar(const ResponseFormat& format, const std::stop_token& cancelled,
                                            std::vector<std::string>& notes) {
  Grammar grammar = grammar::make_grammar(false);
  const auto compile = [&](Rigour rigour, std::vector<std::string>& told) {
    Budget budget(cancelled);
    return add_schema([&] { return parse_schema(format.schema, budget); }, "the response format's schema", rigour,
                      false, grammar, budget, told);
  };
  std::optional<NodeId> answer = grammar::kAnyObject;
  if (format.kind == ResponseFormat::Kind::JsonSchema)
    answer = compile(format.strict ? Rigour::Strict : Rigour::BestEffort, notes);
  if (!answer) {
    std::vector<std::string> told;
    answer = compile(Rigour::Loose, told);
    if (answer && !told.empty()) notes.back() = told[0];
  }
  grammar.answer = answer.value_or(grammar::kAnything);
  return std::make_shared<const Grammar>(std::move(grammar));
}

std::shared_ptr<const Grammar> bare_grammar(grammar::TextRule rule) {
  return std::make_shared<const Grammar>(Grammar{.bare_answer = std::move(rule)});
}

grammar::TextRule regex_rule(const std::string& pattern, const std::stop_token& cancelled) {
  Budget budget(cancelled);
  try {
    auto dfa = std::make_shared<const grammar::Dfa>(grammar::compile_whole_pattern(pattern, budget));
    if (dfa->empty()) throw grammar::PatternError("since it matches no text");
    return {.dfa = std::move(dfa)};
  } catch (const std::invalid_argument& error) {
    const bool completes = dynamic_cast<const grammar::PatternError*>(&error) != nullptr;
    throw std::invalid_argument(fmt::format("the regex cannot be enforced{} {}", completes ? "" : ":", error.what()));
  }
}

grammar::TextRule choice_rule(const std::vector<std::string>& choices) {
  grammar::TextRule rule{.listed = true};
  std::size_t bytes = 0;
  for (const std::string& choice : choices) {
    bytes += choice.size() + 1;
    if (bytes > kMaxChoiceBytes) {
      throw std::invalid_argument(fmt::format("the choices are larger than {} MiB in all", kMaxChoiceBytes >> 20U));
    }
    rule.words.push_back(grammar::to_characters(choice));
  }
  std::ranges::sort(rule.words);
  rule.words.erase(std::ranges::unique(rule.words).begin(), rule.words.end());
  return rule;
}

std::shared_ptr<const grammar::ContextFreeGrammar> gbnf_grammar(const std::string& text,
                                                                const std::stop_token& cancelled) {
  Budget budget(cancelled);
  try {
    auto compiled = std::make_shared<const grammar::ContextFreeGrammar>(grammar::compile_gbnf(text, budget));
    // A grammar that is past the limits before its first character is the request's fault, and not the reply's.
    grammar::GbnfReader reader(*compiled);
    reader.work() = {.limit = grammar::TokenMatcher::kMaxWork};
    reader.settle(reader.start());
    return compiled;
  } catch (const std::exception& error) {
    if (cancelled.stop_requested()) throw;
    throw std::invalid_argument(fmt::format("the grammar cannot be enforced: {}", error.what()));
  }
}

// A tool without a schema takes no arguments. Nor does a strict one that lists no properties, unless it says otherwise.
Value arguments_schema(const Tool& tool, Budget& budget) {
  Value schema = parse_schema(tool.parameters.empty() ? R"({"additionalProperties": false})" : tool.parameters, budget);
  if (!tool.strict || schema.member("properties") != Value::dict({}) || schema.member("required").truthy())
    return schema;
  jinja::Entries entries = schema.as_dict();
  if (!schema.has_key("unevaluatedProperties")) entries.emplace_back("unevaluatedProperties", Value::boolean(false));
  return Value::dict(std::move(entries));
}

grammar::ToolRule tool_rule(const Tool& tool, bool forced, Grammar& grammar, Budget& budget,
                            std::vector<std::string>& notes) {
  grammar::ToolRule rule{.strict = tool.strict};
  if (!tool.strict && !forced) return rule;
  rule.arguments = add_schema([&] { return arguments_schema(tool, budget); },
                              fmt::format("the schema of {}tool {}", tool.strict ? "strict " : "", tool.name),
                              tool.strict ? Rigour::Strict : Rigour::Loose, true, grammar, budget, notes)
                       .value_or(grammar::kAnyObject);
  std::set<std::string> keys;
  for (const grammar::Shape& shape : grammar.nodes[rule.arguments].shapes) {
    for (const std::u32string& key : shape.text.words) keys.insert(grammar::to_utf8(key));
  }
  rule.endings = ValueEndings({keys.begin(), keys.end()});
  return rule;
}

// Strict tools come first in `tools`, so that the others cannot use up their budget.
std::shared_ptr<const Grammar> call_grammar(const std::vector<const Tool*>& tools, bool forced, bool json_calls,
                                            Budget& budget, std::vector<std::string>& notes) {
  Grammar grammar = grammar::make_grammar(!json_calls);
  grammar.json_calls = json_calls;
  std::map<std::u32string, grammar::ToolRule> rules;
  for (const Tool* tool : tools) {
    if (tool->name.find_first_of("<>\n") != std::string::npos) {
      throw std::invalid_argument("a tool's name cannot hold <, > or a line break");
    }
    if (json_calls && tool->name.find_first_of("\"\\") != std::string::npos) {
      throw std::invalid_argument("for this model, a tool's name cannot hold a quotation mark or a backslash");
    }
    const std::u32string name = grammar::to_characters(tool->name);
    if (!rules.contains(name)) rules.emplace(name, tool_rule(*tool, forced, grammar, budget, notes));
  }
  grammar.tool_names.listed = true;
  for (auto& [name, rule] : rules) {
    grammar.tool_names.words.push_back(name);
    grammar.tools.push_back(std::move(rule));
  }
  return std::make_shared<const Grammar>(std::move(grammar));
}

}  // namespace

void add_answer_rules(const ResponseFormat& format, const std::stop_token& cancelled, ReplyRules& rules,
                      std::vector<std::string>& notes) {
  using Kind = ResponseFormat::Kind;
  if (format.is_json()) rules.answer = json_grammar(format, cancelled, notes);
  if (format.kind == Kind::Regex) rules.answer = bare_grammar(regex_rule(format.schema, cancelled));
  if (format.kind == Kind::Choice) rules.answer = bare_grammar(choice_rule(format.choices));
  if (format.kind == Kind::Gbnf) rules.gbnf_answer = gbnf_grammar(format.schema, cancelled);
}

ReplyRules make_reply_rules(const Conversation& conversation, bool json_calls, const std::stop_token& cancelled,
                            std::vector<std::string>& notes) {
  const ToolChoice& choice = conversation.tool_choice;
  ReplyRules rules{.calls_banned = choice.mode == Mode::None && !conversation.tools.empty(),
                   .call_required = choice.mode == Mode::Required || choice.mode == Mode::Named,
                   .several_calls = choice.parallel && choice.mode != Mode::Named};
  std::vector<const Tool*> tools;
  for (const Tool& tool : conversation.tools) {
    if (choice.mode != Mode::None && (choice.mode != Mode::Named || tool.name == choice.name)) tools.push_back(&tool);
  }
  if (tools.empty() && rules.call_required) {
    throw std::invalid_argument("tool_choice asks for a tool that is not in tools");
  }
  std::ranges::stable_partition(tools, &Tool::strict);
  add_answer_rules(conversation.response_format, cancelled, rules, notes);
  if (!tools.empty() && (rules.call_required || rules.holds_answer() || tools[0]->strict)) {
    Budget budget(cancelled);
    rules.call = call_grammar(tools, rules.call_required, json_calls, budget, notes);
  }
  return rules;
}

}  // namespace outrider
