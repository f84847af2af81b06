#include "chat/grammar/gbnf.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <stdexcept>
#include <utility>

#include "chat/grammar/regex.h"

namespace outrider::grammar {
namespace {

using Node = GbnfSyntax::Node;
using Position = ContextFreeGrammar::Position;
using Kind = Position::Kind;
using Callees = std::vector<std::vector<int>>;  // of each rule

// Writes positions from the end of a rule to its start, so that each knows its successor.
class Writer {
 public:
  Writer(const GbnfSyntax& syntax, std::vector<Position>& positions, Budget& budget)
      : syntax_(syntax), positions_(positions), budget_(budget) {}

  // Gives the position at which the node begins.
  int write(int id, int next) {
    const Node& node = syntax_.nodes[id];
    switch (node.kind) {
      case Node::Kind::Characters:
        for (const int set : std::views::reverse(node.parts)) next = add({Kind::Take, set, next});
        return next;
      case Node::Kind::Call:
        return add({Kind::Call, node.parts[0], next});
      case Node::Kind::Sequence:
        for (const int part : std::views::reverse(node.parts)) next = write(part, next);
        return next;
      case Node::Kind::Choice: {
        int start = write(node.parts[0], next);
        for (const int part : node.parts | std::views::drop(1)) start = add({Kind::Fork, write(part, next), start});
        return start;
      }
      case Node::Kind::Repeat:
        break;
    }
    return write_repeat(node, next);
  }

 private:
  int add(Position position) {
    budget_.allocate(2 * sizeof(Position));  // as the vector doubles
    positions_.push_back(position);
    return static_cast<int>(positions_.size()) - 1;
  }

  int write_repeat(const Node& node, int next) {
    int start = next;
    int owed = node.least;
    if (node.most == kUnlimited) {
      const int loop = add({Kind::Fork, 0, next});
      const int round = write(node.parts[0], loop);
      positions_[loop].what = round;
      start = owed-- > 0 ? round : loop;
    } else {
      for (int i = node.least; i < node.most; ++i) start = add({Kind::Fork, write(node.parts[0], start), next});
    }
    for (; owed > 0; --owed) start = write(node.parts[0], start);
    return start;
  }

  const GbnfSyntax& syntax_;
  std::vector<Position>& positions_;
  Budget& budget_;
};

// Follows each rule for as long as it takes no character. This finds which may be empty, and the calls on the way.
Callees find_first_calls(ContextFreeGrammar& grammar) {
  using Place = std::pair<int, int>;  // a rule and one of its positions
  Callees callees(grammar.rules.size());
  std::vector<std::vector<Place>> if_empty(grammar.rules.size());
  std::vector<bool> seen(grammar.positions.size());
  std::vector<Place> open;
  open.reserve(grammar.rules.size());
  for (int rule = 0; rule < std::ssize(grammar.rules); ++rule) open.emplace_back(rule, grammar.rules[rule].start);
  while (!open.empty()) {
    const auto [rule, at] = open.back();
    open.pop_back();
    const Position& position = grammar.positions[at];
    if (position.kind == Kind::Return) {
      grammar.rules[rule].may_be_empty = true;
      for (const Place& place : std::exchange(if_empty[rule], {})) open.push_back(place);
    } else if (position.kind == Kind::Fork && !seen[at]) {
      open.insert(open.end(), {{rule, position.what}, {rule, position.next}});
    } else if (position.kind == Kind::Call && !seen[at]) {
      callees[rule].push_back(position.what);
      (grammar.rules[position.what].may_be_empty ? open : if_empty[position.what]).emplace_back(rule, position.next);
    }
    seen[at] = true;
  }
  return callees;
}

// `callers` counts, for each rule, those that could not be put in order. Going back through them must end in a cycle.
[[noreturn]] void refuse_left_recursion(const GbnfSyntax& syntax, const Callees& callees,
                                        const std::vector<int>& callers) {
  std::vector<int> caller_of(callees.size());
  int rule = 0;
  for (int caller = 0; caller < std::ssize(callees); ++caller) {
    if (callers[caller] == 0) continue;
    rule = caller;
    for (const int callee : callees[caller]) caller_of[callee] = caller;
  }
  for (std::size_t i = 0; i < callees.size() || syntax.rules[rule].name.empty(); ++i) rule = caller_of[rule];
  throw std::invalid_argument(fmt::format(
      "the rule {:.64} is left-recursive, which is supported only in the form a ::= a x | y", syntax.rules[rule].name));
}

void put_in_order(const GbnfSyntax& syntax, ContextFreeGrammar& grammar) {
  const Callees callees = find_first_calls(grammar);
  std::vector<int> callers(callees.size());
  for (const int callee : std::views::join(callees)) ++callers[callee];
  std::vector<int> ordered;
  for (int rule = 0; rule < std::ssize(callees); ++rule) {
    if (callers[rule] == 0) ordered.push_back(rule);
  }
  for (int order = 0; order < std::ssize(ordered); ++order) {
    grammar.rules[ordered[order]].order = order;
    for (const int callee : callees[ordered[order]]) {
      if (--callers[callee] == 0) ordered.push_back(callee);
    }
  }
  if (ordered.size() < callees.size()) refuse_left_recursion(syntax, callees, callers);
}

}  // namespace

ContextFreeGrammar compile_gbnf(std::string_view text, Budget& budget) {
  GbnfSyntax syntax = parse_gbnf(text, budget);
  ContextFreeGrammar grammar{.positions = {{Kind::Return}, {Kind::Accept}}, .sets = std::move(syntax.sets)};
  Writer writer(syntax, grammar.positions, budget);
  for (const GbnfSyntax::Rule& rule : syntax.rules) {
    grammar.rules.push_back({.start = writer.write(rule.body, ContextFreeGrammar::kReturn)});
  }
  put_in_order(syntax, grammar);
  return grammar;
}

}  // namespace outrider::grammar
