// Deterministic finite automata over Unicode characters. From every state, some text leads to acceptance.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "chat/grammar/budget.h"

namespace outrider::grammar {

inline constexpr char32_t kCharacterEnd = 0x110000;
inline constexpr char32_t kSurrogates = 0xD800;
inline constexpr char32_t kLowSurrogates = 0xDC00;
inline constexpr char32_t kSurrogatesEnd = 0xE000;

// A pattern that cannot be made an automaton. The message completes "it cannot be enforced...".
class PatternError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

class Dfa {
 public:
  static constexpr int kDead = -1;
  static constexpr int kMaxStates = 50'000;

  // An automaton whose states have any names but negative ones, which are dead.
  struct Source {
    std::vector<char32_t> starts;                 // of ranges of characters, in any order
    std::function<std::int64_t(char32_t)> label;  // ranges with one label behave alike
    std::int64_t first = 0;
    std::function<std::int64_t(std::int64_t, char32_t)> next;
    std::function<bool(std::int64_t)> accepts;
  };
  // Throws PatternError past kMaxStates.
  Dfa(Source source, Budget& budget);

  // The texts for which `keep` holds, given whether each of the two accepts them.
  static Dfa combine(const Dfa& a, const Dfa& b, bool (*keep)(bool, bool), Budget& budget);
  [[nodiscard]] Dfa at_least(int length, Budget& budget) const;

  [[nodiscard]] bool empty() const { return shortest_.empty(); }  // otherwise it begins in state 0
  [[nodiscard]] int states() const { return static_cast<int>(shortest_.size()); }
  // Characters in one column behave alike in all states. A surrogate has a negative one.
  [[nodiscard]] int columns() const { return width_; }
  [[nodiscard]] int column(char32_t c) const { return c < ascii_.size() ? ascii_[c] : column_of(c); }
  [[nodiscard]] int next(int state, char32_t c) const {
    const int place = column(c);
    return place < 0 ? kDead : next_[(state * width_) + place];
  }
  // The fewest characters that lead to acceptance, and the most that any state needs.
  [[nodiscard]] int shortest(int state) const { return shortest_[state]; }
  [[nodiscard]] int farthest() const { return farthest_; }
  // Whether infinitely many texts lead from each state to acceptance.
  [[nodiscard]] bool endless() const { return endless_; }
  // The first character from `from` on that leaves acceptance within `room` characters in all, or kCharacterEnd.
  [[nodiscard]] char32_t first_allowed(int state, char32_t from, int room) const;
  [[nodiscard]] bool accepts(std::u32string_view text) const;

 private:
  [[nodiscard]] int column_of(char32_t c) const;
  void remove_dead_states(const std::vector<bool>& accepting);
  void merge_columns();

  std::vector<char32_t> starts_;
  std::vector<int> columns_;  // of each range; negative for surrogates
  std::array<int, 128> ascii_{};
  int width_ = 0;
  std::vector<int> next_;
  std::vector<int> shortest_;
  int farthest_ = 0;
  bool endless_ = true;
};

}  // namespace outrider::grammar
