// Reads a text against a context-free grammar, character by character, in all its readings at once. Their stacks form a
// graph: the readings that call a rule at one place share one copy of it, so ambiguity does not multiply them. Equal
// sets of callers have one number, so a loop in the grammar comes back to an equal state, whose mask can be used again.
#pragma once

#include <compare>
#include <cstddef>
#include <map>
#include <vector>

#include "chat/grammar/gbnf.h"
#include "chat/grammar/text_cursor.h"

namespace outrider::grammar {

class GbnfReader {
 public:
  static constexpr std::size_t kMaxStackBytes = std::size_t{32} << 20U;

  struct Item {
    int position = 0;
    int callers = 0;  // the number of the items to which its rule returns

    auto operator<=>(const Item&) const = default;
  };
  using Items = std::vector<Item>;  // sorted

  struct State {
    Items takers;  // each waits for a character
    bool may_end = false;
  };

  explicit GbnfReader(const ContextFreeGrammar& grammar);

  [[nodiscard]] Items start() const;
  // Follows forks, calls and returns. Throws std::runtime_error past the limit of work(), or past kMaxStackBytes.
  State settle(Items open);
  // The items that a character leads to, before they are settled. There are none if it is not allowed.
  Items take(const State& state, char32_t c);
  bool takes_any(const State& state, char32_t first, char32_t last);

  // States that were settled after stacks() gave `count` are of no use after forget_stacks(count).
  [[nodiscard]] std::size_t stacks() const { return stacks_.size(); }
  void forget_stacks(std::size_t count);

  Work& work() { return work_; }

 private:
  using Numbers = std::map<Items, int>;

  int number_of(Items callers);

  const ContextFreeGrammar& grammar_;
  Numbers numbers_;
  std::vector<Numbers::const_iterator> stacks_;  // by number
  std::size_t stack_bytes_ = 0;
  Work work_;
};

}  // namespace outrider::grammar
