// Context-free grammars in llama.cpp's notation, GBNF. Each rule becomes a small automaton that may call other rules.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "chat/grammar/budget.h"
#include "chat/grammar/characters.h"

namespace outrider::grammar {

// A grammar as it was written.
struct GbnfSyntax {
  static constexpr std::size_t kMaxBytes = std::size_t{1} << 20U;
  static constexpr int kMaxDepth = 64;  // of groups and repeats in each other
  static constexpr int kMaxCount = 100'000;

  struct Node {
    enum class Kind : std::uint8_t { Characters, Call, Sequence, Choice, Repeat };
    Kind kind = Kind::Sequence;
    std::vector<int> parts;  // a set for each of the Characters, the rule of a Call, and otherwise nodes
    int least = 0;
    int most = 0;
  };
  struct Rule {
    std::string name;
    int body = -1;
  };

  std::vector<Node> nodes;
  std::vector<Rule> rules;  // the first is the root
  std::vector<CharacterSet> sets;
};

struct ContextFreeGrammar {
  static constexpr int kReturn = 0;  // the position at which every rule ends
  static constexpr int kAccept = 1;  // the position to which the root returns

  struct Position {
    enum class Kind : std::uint8_t { Return, Accept, Take, Call, Fork };
    Kind kind = Kind::Return;
    int what = 0;  // the set of a Take, the rule of a Call, or the other position of a Fork
    int next = 0;
  };
  struct Rule {
    int start = 0;
    bool may_be_empty = false;
    int order = 0;  // is lower than that of any rule that it may call before it has taken a character
  };

  std::vector<Position> positions;
  std::vector<Rule> rules;         // the first is the root
  std::vector<CharacterSet> sets;  // none is empty or holds a surrogate
};

// Both throw std::invalid_argument, which names the line or the rule at fault.
GbnfSyntax parse_gbnf(std::string_view text, Budget& budget);
ContextFreeGrammar compile_gbnf(std::string_view text, Budget& budget);

}  // namespace outrider::grammar
