#include "chat/grammar/regex.h"

#include <fmt/format.h>
#include <utf8proc.h>

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "chat/grammar/dfa.h"

namespace outrider::grammar {
namespace {

using Node = Regex::Node;
using Kind = Node::Kind;

constexpr int kLargestCount = 1'000'000;  // an automaton runs out of states long before

bool is_digit(char32_t c) { return c >= '0' && c <= '9'; }
bool is_letter(char32_t c) { return (c | 0x20U) >= 'a' && (c | 0x20U) <= 'z'; }

CharacterSet shorthand(char32_t letter, Shorthands shorthands) {
  const bool ecma = shorthands == Shorthands::Ecma;
  if (letter == 's') {
    CharacterSet spaces{{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
                        {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}};
    spaces.add(ecma ? CharacterSet{{0xFEFF, 0xFEFF}} : CharacterSet{{0x1C, 0x1F}, {0x85, 0x85}});
    return spaces;
  }
  if (ecma)
    return letter == 'd' ? CharacterSet{{'0', '9'}} : CharacterSet{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
  static const CharacterSet kDigits = *CharacterSet::with_property("Nd");
  static const CharacterSet kWords = [] {
    CharacterSet words = *CharacterSet::with_property("L");
    words.add(*CharacterSet::with_property("N"));
    words.add('_', '_');
    return words;
  }();
  return letter == 'd' ? kDigits : kWords;
}

class Parser {
 public:
  Parser(std::string_view pattern, Shorthands shorthands, bool python, Budget& budget)
      : shorthands_(shorthands), python_(python), budget_(budget) {
    if (pattern.size() > Regex::kMaxBytes) throw PatternError(fmt::format("with more than {} bytes", Regex::kMaxBytes));
    rest_ = text_ = to_characters(pattern);
  }

  Regex parse() {
    read_flags();
    const int whole = read_choice(0);
    if (!rest_.empty()) throw PatternError("with a bracket that closes nothing");
    if (python_) {
      add({.kind = Kind::Sequence, .parts = {whole, add({.kind = Kind::End})}});
      return std::move(regex_);
    }
    const int any = add_set(CharacterSet().complement());
    const int skipped = add({.kind = Kind::Repeat, .parts = {any}, .most = kUnlimited});
    add({.kind = Kind::Sequence, .parts = {skipped, whole}});
    return std::move(regex_);
  }

 private:
  bool skip(std::u32string_view prefix) {
    if (!rest_.starts_with(prefix)) return false;
    rest_.remove_prefix(prefix.size());
    return true;
  }

  char32_t take() {
    if (rest_.empty()) throw PatternError("with an unclosed group, class or escape");
    const char32_t c = rest_[0];
    rest_.remove_prefix(1);
    return c;
  }

  std::u32string take_until(char32_t end) {
    std::u32string taken;
    for (char32_t c = take(); c != end; c = take()) taken += c;
    return taken;
  }

  int add(Node node) {
    budget_.spend(10);
    const auto empty = [&](int part) { return regex_.nodes[part].may_be_empty; };
    if (node.kind == Kind::Set) node.may_be_empty = false;
    if (node.kind == Kind::Sequence) node.may_be_empty = std::ranges::all_of(node.parts, empty);
    if (node.kind == Kind::Choice) node.may_be_empty = std::ranges::any_of(node.parts, empty);
    if (node.kind == Kind::Repeat) node.may_be_empty = node.least == 0 || empty(node.parts[0]);
    regex_.nodes.push_back(std::move(node));
    return static_cast<int>(regex_.nodes.size()) - 1;
  }

  int add_set(const CharacterSet& set, Kind kind = Kind::Set) {
    const auto [place, fresh] = numbers_.try_emplace(set, static_cast<int>(regex_.sets.size()));
    if (fresh) {
      budget_.allocate(8 * set.edges().size());
      regex_.sets.push_back(set);
    }
    return add({.kind = kind, .set = place->second});
  }

  void read_flags() {
    const std::size_t end = rest_.find_first_not_of(U"isu", 2);
    if (!rest_.starts_with(U"(?") || end == std::u32string_view::npos || rest_[end] != ')') return;
    ignores_case_ = rest_.find('i') < end;
    dot_is_all_ = rest_.find('s') < end;
    rest_.remove_prefix(end + 1);
  }

  int read_choice(int depth) {
    if (depth > Regex::kMaxDepth) throw PatternError(fmt::format("with groups more than {} deep", Regex::kMaxDepth));
    std::vector<int> options;
    do {
      std::vector<int> parts;
      while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') parts.push_back(read_repeat(read_atom(depth)));
      options.push_back(parts.size() == 1 ? parts[0] : add({.kind = Kind::Sequence, .parts = parts}));
    } while (skip(U"|"));
    return options.size() == 1 ? options[0] : add({.kind = Kind::Choice, .parts = options});
  }

  std::optional<int> read_count() {
    std::optional<int> count;
    while (!rest_.empty() && is_digit(rest_[0])) {
      count = std::min((10 * count.value_or(0)) + static_cast<int>(take() - '0'), kLargestCount);
    }
    return count;
  }

  // A brace that opens no repeat is an ordinary character.
  std::optional<std::pair<int, int>> read_counts() {
    if (skip(U"*")) return std::pair(0, kUnlimited);
    if (skip(U"+")) return std::pair(1, kUnlimited);
    if (skip(U"?")) return std::pair(0, 1);
    const std::u32string_view before = rest_;
    if (!skip(U"{")) return std::nullopt;
    const std::optional<int> least = read_count();
    const bool is_range = skip(U",");
    const std::optional<int> most = is_range ? read_count() : least;
    if ((least || most || (python_ && is_range)) && skip(U"}"))
      return std::pair(least.value_or(0), most.value_or(kUnlimited));
    rest_ = before;
    return std::nullopt;
  }

  int read_repeat(int atom) {
    const auto counts = read_counts();
    if (!counts) return atom;
    if (counts->first > counts->second) throw PatternError("with a malformed repeat");
    if (rest_.starts_with('+')) throw PatternError("with a possessive repeat");
    skip(U"?");  // Laziness does not change what matches.
    return add({.kind = Kind::Repeat, .parts = {atom}, .least = counts->first, .most = counts->second});
  }

  int read_atom(int depth) {
    if (read_counts()) throw PatternError("with a repeat of nothing");
    if (skip(U"(")) return read_group(depth);
    if (skip(U"^") || skip(U"\\A")) return add({.kind = Kind::Start});
    if (python_ && skip(U"$")) return add_end_of_last_line();
    if (skip(U"$") || skip(U"\\Z") || skip(U"\\z")) return add({.kind = Kind::End});
    if (const bool inside = skip(U"\\B"); inside || skip(U"\\b")) {
      regex_.has_shorthands = true;
      return add_set(shorthand('w', shorthands_), inside ? Kind::NoBoundary : Kind::Boundary);
    }
    if (skip(U".")) {
      CharacterSet breaks{{'\n', '\n'}};
      if (!python_) breaks.add({{'\r', '\r'}, {0x2028, 0x2029}});
      return add_set((dot_is_all_ ? CharacterSet() : breaks).complement());
    }
    if (skip(U"[")) return add_set(read_class());
    if (const std::optional<CharacterSet> set = read_named_set()) return add_set(*set);
    const char32_t c = read_character();
    return add_set(span(c, c));
  }

  // Python's $ also holds before a line break that ends the text.
  int add_end_of_last_line() {
    const int line_break = add({.kind = Kind::Repeat, .parts = {add_set({{'\n', '\n'}})}, .most = 1});
    const int rest = add({.kind = Kind::Sequence, .parts = {line_break, add({.kind = Kind::End})}});
    return add({.kind = Kind::Ahead, .parts = {rest}});
  }

  int read_group(int depth) {
    Kind kind = Kind::Sequence;
    if (skip(U"?=")) {
      kind = Kind::Ahead;
    } else if (skip(U"?!")) {
      kind = Kind::NotAhead;
    } else if (skip(U"?<=") || skip(U"?<!")) {
      throw PatternError("with a lookbehind");
    } else if (skip(U"?P=")) {
      throw PatternError("with a backreference");
    } else if (skip(U"?>")) {
      throw PatternError("with an atomic group");
    } else if (skip(U"?<") || skip(U"?P<")) {
      take_until('>');
    } else if (!skip(U"?:") && rest_.starts_with('?')) {
      throw PatternError("with a group that sets flags or has a condition");
    }
    const bool outer = std::exchange(forbids_, forbids_ != (kind == Kind::NotAhead));
    const int inside = read_choice(depth + 1);
    forbids_ = outer;
    take();
    return kind == Kind::Sequence ? inside : add({.kind = kind, .parts = {inside}});
  }

  CharacterSet read_class() {
    const bool negated = skip(U"^");
    const bool outer = std::exchange(forbids_, forbids_ != negated);
    CharacterSet set;
    // In Python, a bracket that comes first is a member.
    for (bool opening = python_; std::exchange(opening, false) || !skip(U"]");) {
      budget_.spend(1 + (set.edges().size() / 16));
      if (rest_.starts_with(U"[:") && rest_.find(U":]") < 10) throw PatternError("with a POSIX class");
      if (const std::optional<CharacterSet> named = read_named_set()) {
        budget_.spend(named->edges().size() * (2 + (set.edges().size() / 64)));
        set.add(*named);
        continue;
      }
      const char32_t first = read_character();
      char32_t last = first;
      if (!rest_.starts_with(U"-]") && skip(U"-")) {
        if (at_named_set()) {
          set.add('-', '-');
        } else {
          last = read_character();
        }
      }
      if (first > last) throw PatternError("with a range that runs backwards");
      set.add(span(first, last));
    }
    forbids_ = outer;
    return negated ? set.complement() : set;
  }

  CharacterSet span(char32_t first, char32_t last) {
    CharacterSet set{{first, last}};
    if (!ignores_case_) return set;
    budget_.spend(2 * std::size_t{last - first});
    for (char32_t c = first; c <= last; ++c) {
      const auto point = static_cast<utf8proc_int32_t>(c);
      for (const utf8proc_int32_t other : {utf8proc_tolower(point), utf8proc_toupper(point)}) {
        if (other != point) set.add(other, other);
      }
    }
    return set;
  }

  [[nodiscard]] bool at_named_set() const {
    return rest_.size() > 1 && rest_[0] == '\\' &&
           std::u32string_view(U"dDwWsSpP").find(rest_[1]) != std::u32string_view::npos;
  }

  std::optional<CharacterSet> read_named_set() {
    if (!at_named_set()) return std::nullopt;
    take();
    const char32_t letter = take();
    std::optional<CharacterSet> set;
    if (letter == 'p' || letter == 'P') {
      budget_.spend(5000);
      set = CharacterSet::with_property(to_utf8(skip(U"{") ? take_until('}') : std::u32string(1, take())));
      if (!set) throw PatternError("with a Unicode property other than a general category");
    } else {
      regex_.has_shorthands = true;
      // Whoever asks for \d hardly wants another script's digits, but whoever forbids it forbids those too.
      const bool ascii = python_ && letter == (forbids_ ? U'D' : U'd');
      set = shorthand(letter | 0x20U, ascii ? Shorthands::Ecma : shorthands_);
    }
    budget_.spend(set->edges().size());
    return letter < 'a' ? set->complement() : *set;
  }

  char32_t read_hex(std::size_t length) {
    std::u32string written = skip(U"{") ? take_until('}') : U"";
    for (std::size_t due = written.empty() ? length : 0; due > 0; --due) written += take();
    const std::string digits = to_utf8(written);
    if (digits.size() > 8 || digits.find_first_not_of("0123456789abcdefABCDEF") != std::string::npos ||
        std::stoul(digits, nullptr, 16) >= kCharacterEnd) {
      throw PatternError("with a malformed escape");
    }
    return std::stoul(digits, nullptr, 16);
  }

  char32_t read_character() {
    if (!skip(U"\\")) return take();
    const char32_t c = take();
    if (c == '0' && !rest_.empty() && is_digit(rest_[0])) throw PatternError("with an octal escape");
    if (python_ && c == 'U') return read_hex(8);
    if (python_ && c == 'a') return '\a';
    if (const std::size_t at = std::u32string_view(U"nrtfvb0").find(c); at != std::u32string_view::npos) {
      return U"\n\r\t\f\v\b"[at];
    }
    if (c == 'c') return take() % 32;
    if (c == 'x') return read_hex(2);
    if (c == 'u') {
      const char32_t high = read_hex(4);
      const std::u32string_view before = rest_;
      if (high < kSurrogates || high >= kLowSurrogates || !skip(U"\\u")) return high;
      if (const char32_t low = read_hex(4); low >= kLowSurrogates && low < kSurrogatesEnd) {
        return 0x10000 + ((high - kSurrogates) << 10U) + (low - kLowSurrogates);
      }
      rest_ = before;
      return high;
    }
    if (is_digit(c) || c == 'k') throw PatternError("with a backreference");
    if (is_letter(c)) throw PatternError(fmt::format("with \\{}", static_cast<char>(c)));
    return c;
  }

  std::u32string text_;
  std::u32string_view rest_;
  Shorthands shorthands_;
  bool python_;
  Budget& budget_;
  bool forbids_ = false;  // within an odd number of negated classes and lookaheads
  bool ignores_case_ = false;
  bool dot_is_all_ = false;
  Regex regex_;
  std::map<CharacterSet, int> numbers_;
};

}  // namespace

Regex parse_regex(std::string_view pattern, Shorthands shorthands, Budget& budget) {
  return Parser(pattern, shorthands, false, budget).parse();
}

Regex parse_python_regex(std::string_view pattern, Budget& budget) {
  return Parser(pattern, Shorthands::Unicode, true, budget).parse();
}

}  // namespace outrider::grammar
