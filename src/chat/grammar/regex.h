// The syntax of a schema's `pattern`: ECMAScript's, with what Python and Rust commonly add to it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <string_view>
#include <vector>

#include "chat/grammar/budget.h"
#include "chat/grammar/characters.h"

namespace outrider::grammar {

inline constexpr int kUnlimited = std::numeric_limits<int>::max();

// What \d, \w, \s and \b mean. The standard follows ECMAScript, but Python's and Rust's validators take all of Unicode.
enum class Shorthands : std::uint8_t { Ecma, Unicode };

struct Regex {
  static constexpr std::size_t kMaxBytes = 16'384;
  static constexpr int kMaxDepth = 64;

  struct Node {
    enum class Kind : std::uint8_t { Set, Sequence, Choice, Repeat, Start, End, Boundary, NoBoundary, Ahead, NotAhead };
    Kind kind = Kind::Sequence;
    std::vector<int> parts;
    int set = 0;  // of a Set; of a boundary, the characters of words
    int least = 0;
    int most = 0;
    bool may_be_empty = true;
  };

  std::vector<Node> nodes;  // the last is the whole, after any text: a pattern is searched for
  std::vector<CharacterSet> sets;
  bool has_shorthands = false;
};

// Both throw PatternError.
Regex parse_regex(std::string_view pattern, Shorthands shorthands, Budget& budget);
// Where the two syntaxes differ, this reads Python's. The pattern is not searched for, and must match the whole text.
Regex parse_python_regex(std::string_view pattern, Budget& budget);

}  // namespace outrider::grammar
